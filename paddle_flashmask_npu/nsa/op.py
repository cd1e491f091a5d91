"""Attention over selected blocks, as an `AttentionOp` over one backend."""

from collections.abc import Sequence

from paddle import Tensor

from .. import backends
from .._core.tensors import device_type
from .._dispatch.autograd import ForwardResult, Operands, run
from ..backends.nsa_contract import SelectedBackend, Selection


def attend_selected(
    query: Tensor, key: Tensor, value: Tensor, selection: Selection, backend: str | None
) -> tuple[Tensor, Tensor]:
    """Return the differentiable output and the LSE, on the named backend or on the best one that takes the call.

    The inputs are checked ``[1, tokens, heads, dim]`` tensors with no empty axis. The LSE is ``[1, heads, tokens]``.
    """
    chosen = backends.choose_nsa(backend, device_type(query), query, key, value, selection)
    return run(SelectedAttention(chosen, selection), Operands(query=query, key=key, value=value))


class SelectedAttention:
    """This op runs one backend's forward and backward passes over one selection of blocks."""

    def __init__(self, backend: SelectedBackend, selection: Selection) -> None:
        self.backend = backend
        self.selection = selection

    def forward(self, operands: Operands, *, for_backward: bool) -> ForwardResult:
        query, key, value, _, _ = operands
        out, lse = self.backend.forward(query, key, value, self.selection)
        return ForwardResult(out=out, lse=lse, saved=(query, key, value, out, lse))

    def backward(self, saved: Sequence[Tensor], grad_out: Tensor) -> Operands:
        query, key, value, out, lse = saved
        grads = self.backend.backward(query, key, value, out, lse, grad_out, self.selection)
        return Operands(query=grads.query, key=grads.key, value=grads.value)

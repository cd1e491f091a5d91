"""NSA's selected attention on the native kernel."""

from paddle import Tensor

from ..contract import Gradients
from ..nsa_contract import Selection
from .launch import backward_pass, forward_pass
from .records import selection_record


def refusal(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> None:
    return None


def forward(query: Tensor, key: Tensor, value: Tensor, selection: Selection) -> tuple[Tensor, Tensor]:
    records = (selection_record(selection),)
    return forward_pass("flashmask_selected_forward", query, key, value, selection.scale, _pairs(selection), records)


def backward(
    query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, selection: Selection
) -> Gradients:
    tensors, records = (query, key, value, out, lse, grad_out), (selection_record(selection),)
    return backward_pass("flashmask_selected_backward", *tensors, selection.scale, _pairs(selection), records)


def _pairs(selection: Selection) -> int:
    queries, _, count = selection.block_indices.shape
    return int(queries * min(count * selection.block_size, selection.key_bounds[-1]))

"""The two passes: allocating their results, and describing their sweeps as the table in kernel/args.h does."""

from collections.abc import Sequence

import paddle
from paddle import Tensor

from ..._core.paddle_compat import empty
from ..contract import AttentionParams, Gradients
from . import library
from .schedule import Workload
from .structs import WORKSPACE_BYTES_PER_GROUP, Alibi, LaunchArgs, Stage, SweepArgs, TokenTensor
from .tables import alibi_positions, tables_for


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool = False,
    groups: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE, from one launch on so many ``groups`` of cores, or on all of them."""
    batch, queries, heads, _ = query.shape
    out = empty([batch, queries, heads, value.shape[3]], paddle.float32 if float32_out else query.dtype, query.place)
    lse = empty([batch, heads, queries], paddle.float32, query.place)

    launcher = _Launcher(query, key, params, lse, groups, backward=False)
    q, k, v, o = map(launcher.describe, (query, key, value, out))
    launcher.args.by_queries = launcher.sweep(own=[q], other=[k], summed=[v], results=[o], by_keys=False)
    launcher.launch(Stage.FORWARD)
    return out, lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    params: AttentionParams,
    *,
    float32_out: bool = False,
    groups: int | None = None,
) -> Gradients:
    """Return the gradients, from one small launch for the deltas and one for both sweeps."""
    dtype = paddle.float32 if float32_out else query.dtype
    grad_query, grad_key, grad_value = (empty(tensor.shape, dtype, query.place) for tensor in (query, key, value))
    deltas = empty(lse.shape, paddle.float32, query.place)

    launcher = _Launcher(query, key, params, lse, groups, backward=True)
    q, k, v, d_out = map(launcher.describe, (query, key, value, grad_out))
    d_q = launcher.describe(grad_query, result_scale=params.scale)
    d_k = launcher.describe(grad_key, result_scale=params.scale)
    d_v = launcher.describe(grad_value)
    args = launcher.args
    args.out = launcher.describe(out)
    args.deltas = launcher.address(deltas)
    args.by_queries = launcher.sweep(own=[q, d_out], other=[k, v], summed=[k], results=[d_q], by_keys=False)
    args.by_keys = launcher.sweep(own=[k, v], other=[q, d_out], summed=[q, d_out], results=[d_k, d_v], by_keys=True)
    launcher.launch(Stage.DELTAS)
    launcher.launch(Stage.BACKWARD)
    return Gradients(query=grad_query, key=grad_key, value=grad_value)


class _Launcher:
    """One pass's `LaunchArgs`, in ``args``. It keeps alive every tensor whose address they hold."""

    def __init__(
        self, query: Tensor, key: Tensor, params: AttentionParams, lse: Tensor, groups: int | None, *, backward: bool
    ) -> None:
        self._dtype = query.dtype
        self._place = query.place
        self._held: list[Tensor] = []
        batch, queries, heads, _ = query.shape
        groups = groups or library.count_groups(self._dtype, self._place)
        workload = Workload(batch=batch, heads=heads, kv_heads=key.shape[2], groups=groups)
        self._tables = tables_for(params, workload, self._place, backward=backward)
        self.args = LaunchArgs(
            lse=self.address(lse),
            zeros=self._tables.zeros,
            workspace=self.address(empty([groups * WORKSPACE_BYTES_PER_GROUP], paddle.uint8, self._place)),
            groups=groups,
            batch=batch,
            heads=heads,
            queries=queries,
            scale=params.scale,
        )
        if params.softcap is not None:
            self.args.softcap = params.softcap
            self.args.scale_over_softcap = params.scale / params.softcap

        self._query_positions = 0
        self._key_positions = 0
        if params.alibi_slopes is not None:
            self.args.alibi = Alibi.SQRT if params.alibi_sqrt else Alibi.LINEAR
            self.args.slopes = self.address(params.alibi_slopes)
            self.args.slopes_per_batch = heads if params.alibi_slopes.shape[0] > 1 else 0
            positions = alibi_positions(params.positions, self._place)
            self._query_positions, self._key_positions = map(self.address, positions)

    def address(self, tensor: Tensor) -> int:
        """Return the address of the tensor, or of a contiguous copy."""
        self._held.append(tensor.contiguous())
        return self._held[-1].data_ptr()

    def describe(self, tensor: Tensor, *, result_scale: float = 1.0) -> TokenTensor:
        """Return the record of a ``[batch, length, heads, dim]`` tensor."""
        _, length, heads, dim = tensor.shape
        return TokenTensor(
            address=self.address(tensor),
            length=length,
            heads=heads,
            dim=dim,
            element_bytes=tensor.element_size(),
            query_heads_per_head=self.args.heads // heads,
            result_scale=result_scale,
        )

    def sweep(
        self,
        *,
        own: Sequence[TokenTensor],
        other: Sequence[TokenTensor],
        summed: Sequence[TokenTensor],
        results: Sequence[TokenTensor],
        by_keys: bool,
    ) -> SweepArgs:
        """Return the record of a sweep whose strips are of queries, or with ``by_keys`` of keys."""
        return SweepArgs(
            own=tuple(own),
            other=tuple(other),
            summed=tuple(summed),
            results=tuple(results),
            schedule=self._tables.by_keys if by_keys else self._tables.by_queries,
            own_positions=self._key_positions if by_keys else self._query_positions,
            other_positions=self._query_positions if by_keys else self._key_positions,
            score_count=len(own),
            result_count=len(results),
        )

    def launch(self, stage: Stage) -> None:
        """Queue the kernel, which takes a copy of ``args``."""
        self.args.stage = stage
        library.launch(self.args, self._dtype, self._place)

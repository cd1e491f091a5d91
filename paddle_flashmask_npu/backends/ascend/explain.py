"""The operator calls that the ascend backend makes for a mask."""

from ...masks.positions import whole_positions
from ...masks.tiles import common_planes
from ..explain import ExplainRequest, Explanation, explain_fallback, plural
from .planning import CallPlan, OperatorCall, PlanOptions, SparseMode, plan_for
from .planning.limits import size_refusal

_FIXED_WORKSPACE = 20 * 2**20 + 48 * 2 * 512 * 512 * 4
"""What CANN 8.0's backward reserves whatever the call: 20 MiB, and two float32 tiles for each of 48 vector cores."""


def explain(request: ExplainRequest) -> Explanation:
    """Plan the calls, as a real pass would, and describe them with one line for each sparse mode."""
    if reason := size_refusal(request.heads, request.head_dim):
        return explain_fallback(request, "portable", reason)
    mask = request.mask
    batch, mask_heads = common_planes(mask.shape, request.block_mask)
    options = PlanOptions(
        batch=batch,
        heads=request.heads,
        alibi=request.alibi and not request.bias,
        bias=request.bias,
        dropout=request.dropout,
    )
    plan = plan_for(mask, whole_positions(mask), options, request.block_mask)
    calls_by_modes: dict[tuple[SparseMode, SparseMode], list[OperatorCall]] = {}
    for call in plan.calls:
        calls_by_modes.setdefault((call.mode, call.forward_mode), []).append(call)
    route = [_route_line(calls, request) for calls in calls_by_modes.values()]
    if request.bias and request.dropout:
        route.append('a bias with dropout comes here only with backend="ascend", and otherwise takes portable')
    return Explanation(
        backend=request.backend,
        route=tuple(route),
        calls=len(plan.calls),
        # A block mask that keeps everything is left out of the plan, but its heads still count.
        computed_pairs=plan.computed_pairs * mask_heads // plan.head_groups,
        visible_pairs=request.count_visible_pairs(),
        mask_bytes=plan.mask_bytes,
        workspace_bytes=max((_workspace_bytes(call, plan, request) for call in plan.calls), default=0),
    )


def _route_line(calls: list[OperatorCall], request: ExplainRequest) -> str:
    """Return a line such as "1 band call (sparse mode 4): 3 sequences, 21,425 pairs", for calls of the same modes."""
    mode = calls[0].mode
    is_dense = mode is SparseMode.DENSE
    notes = [f"sparse mode {mode.value}"]
    if calls[0].forward_mode is not mode:
        notes.append(f"forward as {calls[0].forward_mode.value}")
    if request.bias:
        notes.append("with a bias")
    if is_dense and request.alibi:
        notes.append("ALiBi as a bias")
    if request.block_mask is not None:
        notes.append("with a block mask")
    heading = plural(len(calls), f"{mode.label} call")
    sequences = plural(sum(call.sequences for call in calls), "strip" if is_dense else "sequence")
    pairs = plural(sum(call.computed_pairs for call in calls), "pair")
    return f"{heading} ({', '.join(notes)}): {sequences}, {pairs}"


def _workspace_bytes(call: OperatorCall, plan: CallPlan, request: ExplainRequest) -> int:
    """Estimate the scratch of a call's backward launch, which is larger than forward's, as CANN 8.0 adds it up."""
    heads = plan.heads_in_plane
    kv_heads = max(1, request.kv_heads // plan.head_groups)
    float32_gradients = 4 * request.head_dim * (call.num_rows * heads + 2 * call.num_columns * kv_heads)
    deltas = 4 * 8 * call.num_rows * heads  # Each is stored in 8 lanes.
    dropout_as_bytes = call.area * heads if request.dropout else 0
    return _FIXED_WORKSPACE + float32_gradients + deltas + dropout_as_bytes

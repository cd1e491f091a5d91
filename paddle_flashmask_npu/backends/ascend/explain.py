"""The operator calls that the ascend backend makes for a mask."""

from ...masks.positions import whole_positions
from ..explain import ExplainRequest, Explanation, plural
from .planning import OperatorCall, PlanOptions, SparseMode, plan_for


def explain(request: ExplainRequest) -> Explanation:
    """Plan the calls, as a real pass would, and describe them with one line for each sparse mode."""
    mask = request.mask
    options = PlanOptions(batch=mask.shape[0], heads=request.heads, alibi=request.alibi, dropout=request.dropout)
    plan = plan_for(mask, whole_positions(mask), options)
    calls_by_mode: dict[SparseMode, list[OperatorCall]] = {}
    for call in plan.calls:
        calls_by_mode.setdefault(call.mode, []).append(call)
    return Explanation(
        backend=request.backend,
        route=tuple(_route_line(mode, calls, alibi=request.alibi) for mode, calls in calls_by_mode.items()),
        calls=len(plan.calls),
        computed_pairs=plan.computed_pairs,
        visible_pairs=mask.visible_pairs,
        mask_bytes=plan.mask_bytes,
    )


def _route_line(mode: SparseMode, calls: list[OperatorCall], *, alibi: bool) -> str:
    """Return a line such as "1 causal call (sparse mode 3): 3 sequences, 21,425 pairs"."""
    is_dense = mode is SparseMode.DENSE
    heading = plural(len(calls), f"{mode.label} call")
    note = ", ALiBi as a bias" if is_dense and alibi else ""
    sequences = plural(sum(call.sequences for call in calls), "strip" if is_dense else "sequence")
    pairs = plural(sum(call.computed_pairs for call in calls), "pair")
    return f"{heading} (sparse mode {mode.value}{note}): {sequences}, {pairs}"

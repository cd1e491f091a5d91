"""The operator calls that the ascend backend makes for a mask."""

from ...masks.positions import whole_positions
from ..explain import ExplainRequest, Explanation, plural
from .planning import Mode, Terms, plan_for


def explain(request: ExplainRequest) -> Explanation:
    """Plan the calls, as a real pass would, and describe them with one line for each sparse mode."""
    mask = request.mask
    terms = Terms(mask.shape[0], request.heads, alibi=request.alibi, dropout=request.dropout)
    plan = plan_for(mask, whole_positions(mask), terms)
    route = []
    for mode in dict.fromkeys(call.mode for call in plan.calls):
        calls = [call for call in plan.calls if call.mode is mode]
        parts = plural(sum(call.sequences for call in calls), "strip" if mode is Mode.DENSE else "sequence")
        pairs = plural(sum(call.computed_pairs for call in calls), "pair")
        bias = ", ALiBi as a bias" if mode is Mode.DENSE and request.alibi else ""
        route.append(f"{plural(len(calls), f'{mode.label} call')} (sparse mode {mode.value}{bias}): {parts}, {pairs}")
    return Explanation(
        backend=request.backend,
        route=tuple(route),
        calls=len(plan.calls),
        computed_pairs=plan.computed_pairs,
        visible_pairs=mask.visible_pairs,
        mask_bytes=plan.mask_bytes,
    )

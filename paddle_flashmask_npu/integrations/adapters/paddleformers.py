"""What PaddleFormers' stock models do with indices, and the mending of its cross-entropy."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn

from ..library import Library
from ..patches import replace, replaced


class PaddleFormersAdapter(Library):
    """PaddleFormers, under that name or as part of PaddleFleet."""

    drops_zero_losses = False

    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a stock model drops its indices, as ``sdpa`` does on any device but a GPU."""
        implementation = getattr(model.config, "_attn_implementation", None)
        return implementation == "sdpa" and not paddle.get_device().startswith("gpu")

    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this is a ``CriterionLayer`` that computes the cross-entropy, and not DPO's or KTO's loss."""
        return _loss_type(layer) == "sft"

    def mend_loss(self, layer: nn.Layer) -> None:
        """Give a batch with no label a loss of 0 in place of NaN, if this layer is the library's cross-entropy."""
        mend = {"sft": _zero_loss_without_labels, "mtp_sft": _zero_loss_at_each_depth}.get(_loss_type(layer))
        if mend is not None and not isinstance(layer.loss_foward_fn, partial):  # The library spells it so.
            replace(layer, "loss_foward_fn", partial(mend, layer.loss_foward_fn))


def _loss_type(layer: nn.Layer) -> str:
    """Return the name of the loss that a ``CriterionLayer`` computes, and "" for any other layer."""
    return layer.loss_type if type(layer).__name__ in ("CriterionLayer", "CriterionLayerPipe") else ""


def _zero_loss_without_labels(
    loss: Callable[..., Any], criterion: nn.Layer, logits: Any, labels: Tensor, loss_mask: Any = None, **options: Any
) -> Any:
    """Run the cross-entropy, whose mean over no labels is NaN. Such a batch gets stand-in labels, and no weight."""
    uses_mask = loss_mask is not None and not criterion.use_filtered_label_loss
    counted = loss_mask.astype("bool") if uses_mask else labels != criterion.ignored_index
    has_label = counted.any()  # It stays a tensor, so that the host need not wait for the device.
    stand_ins = paddle.full_like(labels, 1 if criterion.ignored_index == 0 else 0)
    labels = paddle.where(has_label.expand(labels.shape), labels, stand_ins)
    if uses_mask:
        loss_mask = loss_mask.astype("float32") + (~has_label).astype("float32")
    losses = loss(criterion, logits, labels, loss_mask, **options)
    return paddle.utils.map_structure(lambda each: each * has_label.astype(each.dtype), losses)


def _zero_loss_at_each_depth(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the loss of multi-token prediction, which takes the cross-entropy once for each number of tokens ahead."""
    module: Any = sys.modules[loss.__module__]
    with replaced(module, "sft_loss_forward", partial(_zero_loss_without_labels, module.sft_loss_forward)):
        return loss(*args, **kwargs)

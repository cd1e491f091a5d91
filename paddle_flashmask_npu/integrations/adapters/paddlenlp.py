"""What PaddleNLP's stock models do with indices, and how its loss is known."""

import paddle
from paddle import nn

from ..library import Library


class PaddleNLPAdapter(Library):
    """PaddleNLP."""

    drops_zero_losses = True

    def ignores_indices(self, model: nn.Layer) -> bool:
        """Return whether a stock model drops its indices: only flash attention reads them, and not on an NPU."""
        return not getattr(model.config, "use_flash_attention", False) or paddle.get_device().startswith("npu")

    def is_token_mean_loss(self, layer: nn.Layer) -> bool:
        """Return whether this is one of the library's ``...PretrainingCriterion`` layers."""
        kind = type(layer)
        return kind.__module__.startswith("paddlenlp.") and kind.__name__.endswith("PretrainingCriterion")

"""The names, arguments and faults of PaddleFleet's attention class, as read in its source."""

from enum import Enum
from types import SimpleNamespace

import paddle
from paddle.nn.functional import flashmask_attention, scaled_dot_product_attention

AttnMaskType = Enum("AttnMaskType", ["padding", "causal", "no_mask"])


class DotProductAttention(paddle.nn.Layer):
    def __init__(self, softmax_scale, sliding_window=None, softmax_offset=None, attention_dropout=0.0):
        super().__init__()
        self.config = SimpleNamespace(gpt_model_use_experimental_version=False)
        self.attn_mask_type = AttnMaskType.causal
        self.context_parallel_size = 1
        self.head_wise_swa_ratio = 0.0
        self.softmax_scale = softmax_scale
        self.sliding_window = sliding_window
        self.softmax_offset = softmax_offset
        self.attention_dropout = paddle.nn.Dropout(attention_dropout)

    def forward(
        self,
        query,
        key,
        value,
        attention_mask,
        attn_mask_startend_row_indices=None,
        attn_mask_type=None,
        attention_bias=None,
        packed_seq_params=None,
    ):
        """In float32 it ignores the indices. Otherwise it forgets its scale and its sink, and always drops out."""
        if query.dtype == paddle.float32 or attn_mask_startend_row_indices is None:
            return scaled_dot_product_attention(query, key, value, is_causal=True).flatten(2)
        causal = attn_mask_type == AttnMaskType.causal
        dropout = self.attention_dropout.p
        indices = attn_mask_startend_row_indices
        return flashmask_attention(query, key, value, indices, dropout=dropout, causal=causal).flatten(2)

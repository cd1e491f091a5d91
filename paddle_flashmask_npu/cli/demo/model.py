"""The demo's model: a small byte-level transformer whose attention function is passed in."""

from collections.abc import Callable

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

BYTE_VALUES = 256
START_TOKEN = BYTE_VALUES
LAYERS = 2
HEADS = 2
HEAD_DIM = 64
HIDDEN_SIZE = HEADS * HEAD_DIM

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""It takes a query, a key and a value and returns the output, all ``[batch, tokens, heads, dim]``."""


class ByteTransformer(nn.Layer):
    """This pre-norm decoder with rotary positions predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES + 1, HIDDEN_SIZE, weight_attr=nn.initializer.Normal())
        self.blocks = nn.LayerList([_DecoderLayer() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, BYTE_VALUES))

    def forward(self, ids: np.ndarray, positions: np.ndarray, attend: AttentionFunction) -> Tensor:
        """Return the logits, ``[batch, tokens, 256]``, for int64 ``ids`` and ``positions`` of ``[batch, tokens]``."""
        frequencies = 1000.0 ** -np.linspace(0, 1, HEAD_DIM // 2)
        angles = positions[..., None, None] * frequencies
        # Each head gets a copy, as broadcasting is slow on Paddle's CPU.
        cos = paddle.to_tensor(np.cos(angles, dtype=np.float32).repeat(HEADS, axis=2))
        sin = paddle.to_tensor(np.sin(angles, dtype=np.float32).repeat(HEADS, axis=2))
        states = self.embedding(paddle.to_tensor(ids))
        for block in self.blocks:
            states = block(states, cos, sin, attend)
        return self.head(states)


class _DecoderLayer(nn.Layer):
    """One layer applies attention and then an MLP, each with a residual connection."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(HIDDEN_SIZE)
        self.qkv_proj = nn.LayerList([nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, bias_attr=False) for _ in range(3)])
        self.o_proj = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, bias_attr=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(HIDDEN_SIZE),
            nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(2 * HIDDEN_SIZE, HIDDEN_SIZE),
        )

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, attend: AttentionFunction) -> Tensor:
        """Transform ``[batch, tokens, hidden]``. ``cos`` and ``sin`` are ``[batch, tokens, heads, dim / 2]``."""
        normed = self.norm(states)
        q, k, v = (
            rearrange(linear(normed), "batch tokens (heads dim) -> batch tokens heads dim", heads=HEADS)
            for linear in self.qkv_proj
        )
        attended = attend(_rotate(q, cos, sin), _rotate(k, cos, sin), v)
        states = states + self.o_proj(attended.flatten(2))
        return states + self.mlp(states)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary position embedding, which pairs the first half of each head with its second half."""
    first, second = heads.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, first * sin + second * cos], axis=-1)

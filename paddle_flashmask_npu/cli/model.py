"""The demo's model: a small byte-level transformer whose attention is passed in."""

from collections.abc import Callable

import numpy as np
import paddle
from einops import rearrange
from paddle import Tensor, nn

START_TOKEN = 256  # follows the 256 byte values
LAYERS, HEADS, HEAD_DIM = 2, 2, 64
WIDTH = HEADS * HEAD_DIM

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # query, key, value: [batch, tokens, heads, dim]


class ByteTransformer(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(START_TOKEN + 1, WIDTH, weight_attr=nn.initializer.Normal())
        self.blocks = nn.LayerList([_Block() for _ in range(LAYERS)])
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, START_TOKEN))

    def forward(self, ids: np.ndarray, positions: np.ndarray, attend: Attend) -> Tensor:
        """Logits ``[batch, tokens, 256]`` for int64 ``ids`` and ``positions`` of ``[batch, tokens]``."""
        angles = positions[..., None, None] * 1000.0 ** -np.linspace(0, 1, HEAD_DIM // 2)
        # A copy for each head, as broadcasting is slow on Paddle's CPU.
        cos, sin = (paddle.to_tensor(wave(angles, dtype=np.float32).repeat(HEADS, 2)) for wave in (np.cos, np.sin))
        states = self.embedding(paddle.to_tensor(ids))
        for block in self.blocks:
            states = block(states, cos, sin, attend)
        return self.head(states)


class _Block(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.projections = nn.LayerList([nn.Linear(WIDTH, WIDTH, bias_attr=False) for _ in range(3)])
        self.output = nn.Linear(WIDTH, WIDTH, bias_attr=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, states: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        normed = self.norm(states)
        query, key, value = (rearrange(linear(normed), "b t (h d) -> b t h d", h=HEADS) for linear in self.projections)
        mixed = attend(_rotate(query, cos, sin), _rotate(key, cos, sin), value)
        states = states + self.output(rearrange(mixed, "b t h d -> b t (h d)"))
        return states + self.mlp(states)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding."""
    first, second = heads.chunk(2, axis=-1)
    return paddle.concat([first * cos - second * sin, first * sin + second * cos], axis=-1)

"""Train one NSA layer to look facts up far outside its sliding window, beside the same layer with only that window.

    python examples/nsa_retrieval.py

A document is noise with a few facts scattered in it. A fact is one token that carries a name and a value. After more
noise than the window can span come the questions: a name each, to be answered with its value. Every document gives
the names new values, so the answers can't be memorised, and a query may select only 4 of its 12 to 20 blocks.
"""

import argparse
from typing import NamedTuple

import numpy as np
import paddle
from paddle import nn

import paddle_flashmask_npu as fm

NAMES, VALUES, FACTS = 16, 16, 6
HIDDEN, HEADS, WINDOW, BLOCK = NAMES + VALUES, 2, 16, 8


class Batch(NamedTuple):
    """Documents packed end to end."""

    tokens: np.ndarray  # [tokens, HIDDEN]: a one-hot name beside a one-hot value, plus noise
    cu_seqlens: np.ndarray
    questions: np.ndarray  # positions in the batch
    answers: np.ndarray
    fact_blocks: np.ndarray  # the block of its own document that holds each answer


def make_batch(rng, documents):
    cu_seqlens = np.append(0, rng.integers(12 * BLOCK, 20 * BLOCK + 1, documents).cumsum())
    places = np.array([rng.choice(length - FACTS - WINDOW, FACTS, replace=False) for length in np.diff(cu_seqlens)])
    facts, questions = (cu_seqlens[:-1, None] + places).ravel(), (cu_seqlens[1:, None] - 1 - np.arange(FACTS)).ravel()
    names = np.ravel([rng.permutation(NAMES)[:FACTS] for _ in range(documents)])
    answers = rng.integers(0, VALUES, len(facts))
    tokens = 0.3 * rng.standard_normal((cu_seqlens[-1], HIDDEN), np.float32)
    for rows, features in ((facts, names), (facts, NAMES + answers), (questions, names)):
        tokens[rows, features] += 6
    return Batch(tokens, cu_seqlens, questions, answers, places.ravel() // BLOCK)


class Model(nn.Layer):
    def __init__(self, closed_branches):
        super().__init__()
        self.attention = fm.NativeSparseAttention(
            HIDDEN,
            HEADS,
            compress_size=BLOCK,
            compress_stride=BLOCK // 2,
            block_size=BLOCK,
            block_count=4,
            initial_blocks=0,
            local_blocks=1,
            sliding_window=WINDOW,
            rope_theta=None,  # Only names matter here, and not where they stand.
        )
        self.readout = nn.Linear(HIDDEN, VALUES)
        # The gates come in the order compressed, selected, sliding. This bias shuts one for good.
        bias = np.repeat([-1e4 * (branch in closed_branches) for branch in range(3)], HEADS)
        self.attention.gate_proj.bias.set_value(bias.astype(np.float32))

    def forward(self, batch):
        """The logits of each answer, and the blocks that its question selected."""
        out, blocks = self.attention(paddle.to_tensor(batch.tokens), batch.cu_seqlens, return_topk_indices=True)
        return self.readout(fm.index_first_axis(out, batch.questions)), blocks.numpy()[batch.questions, 0]


def train(closed_branches, steps, seed):
    """On unseen documents: the share of right answers, and of questions that selected their fact's block."""
    paddle.seed(seed)
    model, rng = Model(closed_branches), np.random.default_rng(seed)
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    for _ in range(steps):
        batch = make_batch(rng, documents=8)
        nn.functional.cross_entropy(model(batch)[0], paddle.to_tensor(batch.answers)).backward()
        optimizer.step()
        optimizer.clear_grad()
    batch = make_batch(rng, documents=100)
    with paddle.no_grad():
        logits, blocks = model(batch)
    return (logits.numpy().argmax(axis=1) == batch.answers).mean(), (batch.fact_blocks == blocks.T).any(axis=0).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"Guessing answers {1 / VALUES:.0%} of the questions.")
    for name, closed_branches in (("Sliding window alone", (0, 1)), ("Native Sparse Attention", ())):
        right, found = train(closed_branches, arguments.steps, arguments.seed)
        print(f"{name} answers {right:.0%}, and selects the fact's block for {found:.0%}.")


if __name__ == "__main__":
    main()

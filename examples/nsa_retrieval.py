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

NAMES = 16
VALUES = 16
FACTS = 6  # in each document
HIDDEN = NAMES + VALUES
HEADS = 2
WINDOW = 16
BLOCK = 8
COMPRESSED, SELECTED, SLIDING = BRANCHES = range(3)  # The order of the layer's gates.


class Batch(NamedTuple):
    """Documents packed end to end."""

    tokens: np.ndarray  # [tokens, HIDDEN]: a one-hot name beside a one-hot value, plus noise
    cu_seqlens: np.ndarray
    questions: np.ndarray  # positions in the batch
    answers: np.ndarray
    fact_blocks: np.ndarray  # the block of its own document that holds each answer


def make_batch(rng, documents):
    """Return random documents, each with its facts somewhere early and its questions at the very end."""
    lengths = rng.integers(12 * BLOCK, 20 * BLOCK + 1, documents)
    cu_seqlens = np.append(0, lengths.cumsum())
    # [documents, FACTS], counted within each document. No question's window reaches a fact.
    fact_positions = np.array([rng.choice(length - FACTS - WINDOW, FACTS, replace=False) for length in lengths])
    facts = (cu_seqlens[:-1, None] + fact_positions).ravel()
    questions = (cu_seqlens[1:, None] - 1 - np.arange(FACTS)).ravel()
    names = np.ravel([rng.permutation(NAMES)[:FACTS] for _ in range(documents)])
    answers = rng.integers(0, VALUES, len(facts))

    tokens = 0.3 * rng.standard_normal((cu_seqlens[-1], HIDDEN), np.float32)
    tokens[facts, names] += 6
    tokens[facts, NAMES + answers] += 6
    tokens[questions, names] += 6
    return Batch(
        tokens=tokens,
        cu_seqlens=cu_seqlens,
        questions=questions,
        answers=answers,
        fact_blocks=fact_positions.ravel() // BLOCK,
    )


class Model(nn.Layer):
    """One NSA layer, with some of its branches shut, and a linear readout of the answer."""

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
        # A large negative bias shuts a branch's gate for good.
        bias = np.repeat([-1e4 * (branch in closed_branches) for branch in BRANCHES], HEADS)
        self.attention.gate_proj.bias.set_value(bias.astype(np.float32))

    def forward(self, batch):
        """Return the logits of each answer, and the blocks that its question selected."""
        out, blocks = self.attention(paddle.to_tensor(batch.tokens), batch.cu_seqlens, return_topk_indices=True)
        return self.readout(fm.index_first_axis(out, batch.questions)), blocks.numpy()[batch.questions, 0]


def train(closed_branches, steps, seed):
    """Train a model. Return its share of right answers on unseen documents, and how often it chose the fact's block."""
    paddle.seed(seed)
    rng = np.random.default_rng(seed)
    model = Model(closed_branches)
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    for _ in range(steps):
        batch = make_batch(rng, documents=8)
        logits, _ = model(batch)
        nn.functional.cross_entropy(logits, paddle.to_tensor(batch.answers)).backward()
        optimizer.step()
        optimizer.clear_grad()
    batch = make_batch(rng, documents=100)
    with paddle.no_grad():
        logits, blocks = model(batch)
    is_right = logits.numpy().argmax(axis=1) == batch.answers
    found_block = (blocks == batch.fact_blocks[:, None]).any(axis=1)
    return is_right.mean(), found_block.mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(f"Guessing answers {1 / VALUES:.0%} of the questions.")
    for name, closed_branches in (("Sliding window alone", (COMPRESSED, SELECTED)), ("Native Sparse Attention", ())):
        right, found = train(closed_branches, arguments.steps, arguments.seed)
        print(f"{name} answers {right:.0%}, and selects the fact's block for {found:.0%}.")


if __name__ == "__main__":
    main()

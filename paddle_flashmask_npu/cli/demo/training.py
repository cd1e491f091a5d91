"""The demo's training loop, which is all that packed training takes: a sampler, a collator and a mask."""

import math
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import paddle

from ...attention import flashmask_attention
from ...collator import FlashMaskCollator
from ...masks import FlashMask
from ...packing import PackedBatchSampler
from .model import AttentionFunction, ByteTransformer

Batch = dict[str, np.ndarray]

_LEARNING_RATE = 6e-3
_WARM_UP_STEPS = 10
_BAR_WIDTH = 24


class TrainingTotals(NamedTuple):
    """These totals say how much one call of `train` did."""

    steps: int
    tokens: int
    seconds: float


def packed_attention(batch: Batch) -> AttentionFunction:
    """Return causal attention that stays within each document of a collated batch."""
    # One mask serves every layer and the backward pass.
    mask = FlashMask(batch["attn_mask_startend_row_indices"], causal=True)
    return partial(flashmask_attention, startend_row_indices=mask)


def bits_per_byte(model: ByteTransformer, batch: Batch, attend: AttentionFunction) -> paddle.Tensor:
    """Return the model's mean next-byte loss on a collated batch, in bits."""
    logits = model(batch["input_ids"], batch["position_ids"], attend)
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(batch["labels"])) / math.log(2)


def train(
    model: ByteTransformer, documents: list[np.ndarray], sampler: PackedBatchSampler, seconds: int
) -> TrainingTotals:
    """Train on packed rows of these documents for about ``seconds``, and for at least one step."""
    optimizer = paddle.optimizer.AdamW(_LEARNING_RATE, beta2=0.98, parameters=model.parameters())
    start = time.perf_counter()
    progress = 0.0  # The share of the time that has passed.
    tokens = 0
    losses = []
    for step, batch in enumerate(_endless_batches(documents, sampler), 1):
        # The learning rate warms up, stays level, and falls to 0 over the second half of the time.
        optimizer.set_lr(_LEARNING_RATE * min(step / _WARM_UP_STEPS, 1, 2 * (1 - progress)))
        loss = bits_per_byte(model, batch, packed_attention(batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()

        losses.append(float(loss))
        tokens += batch["input_ids"].size
        previous_progress = progress
        progress = min((time.perf_counter() - start) / seconds, 1) if seconds else 1
        _draw_bar(previous_progress, progress, f"step {step}, {np.mean(losses[-10:]):.2f} bits a byte")
        if progress == 1:
            break
    return TrainingTotals(steps=len(losses), tokens=tokens, seconds=time.perf_counter() - start)


def _endless_batches(documents: list[np.ndarray], sampler: PackedBatchSampler) -> Iterator[Batch]:
    """Yield one packed row at a time, epoch after epoch."""
    pieces = sampler.cut(documents)  # A document that is longer than a row becomes several pieces.
    collate = FlashMaskCollator()
    for epoch in count():
        sampler.set_epoch(epoch)
        for row in sampler:
            yield collate([pieces[index] for index in row])


def _draw_bar(previous_progress: float, progress: float, note: str) -> None:
    """Redraw the progress bar in a terminal. A log gets a new line for each fifth of the training."""
    filled = "#" * int(progress * _BAR_WIDTH)
    line = f"  [{filled.ljust(_BAR_WIDTH, '.')}] {progress:4.0%}  {note} "
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if progress == 1 else "", file=sys.stderr, flush=True)
    elif int(progress * 5) > int(previous_progress * 5):
        print(line.rstrip(), file=sys.stderr, flush=True)

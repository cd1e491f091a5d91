"""The demo's training loop, which is all that packed training takes: a sampler, a collator and a mask."""

import math
import sys
import time
from collections.abc import Iterator
from functools import partial
from itertools import count

import numpy as np
import paddle

from ..attention import flashmask_attention
from ..collator import FlashMaskCollator
from ..masks import FlashMask
from ..packing import PackedBatchSampler
from .model import Attend, ByteTransformer

Batch = dict[str, np.ndarray]

_LEARNING_RATE = 6e-3
_WARM_UP_STEPS = 10
_BAR_WIDTH = 24


def packed_attention(batch: Batch) -> Attend:
    # One mask serves every layer and the backward pass.
    mask = FlashMask(batch["attn_mask_startend_row_indices"], causal=True)
    return partial(flashmask_attention, startend_row_indices=mask)


def bits_per_byte(model: ByteTransformer, batch: Batch, attend: Attend) -> paddle.Tensor:
    logits = model(batch["input_ids"], batch["position_ids"], attend)
    return paddle.nn.functional.cross_entropy(logits, paddle.to_tensor(batch["labels"])) / math.log(2)


def train(
    model: ByteTransformer, documents: list[np.ndarray], sampler: PackedBatchSampler, seconds: int
) -> tuple[int, int, float]:
    """Train for about ``seconds``, and at least one step. Returns the steps, the tokens and the time taken."""
    optimizer = paddle.optimizer.AdamW(_LEARNING_RATE, beta2=0.98, parameters=model.parameters())
    start, steps, tokens, progress, losses = time.perf_counter(), 0, 0, 0.0, []
    batches = _batches(documents, sampler)
    while progress < 1:
        batch, steps = next(batches), steps + 1
        optimizer.set_lr(_LEARNING_RATE * min(steps / _WARM_UP_STEPS, 1, 2 * (1 - progress)))
        loss = bits_per_byte(model, batch, packed_attention(batch))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(float(loss))
        tokens += batch["input_ids"].size
        before, progress = progress, min((time.perf_counter() - start) / seconds, 1) if seconds else 1
        _draw_bar(before, progress, f"step {steps}, {np.mean(losses[-10:]):.2f} bits a byte")
    return steps, tokens, time.perf_counter() - start


def _batches(documents: list[np.ndarray], sampler: PackedBatchSampler) -> Iterator[Batch]:
    pieces, collate = sampler.cut(documents), FlashMaskCollator()
    for epoch in count():
        sampler.set_epoch(epoch)
        for row in sampler:
            yield collate([pieces[number] for number in row])


def _draw_bar(before: float, progress: float, note: str) -> None:
    """Redraw one line in a terminal. A log gets a line for each fifth of the run."""
    line = f"  [{'#' * int(progress * _BAR_WIDTH):.<{_BAR_WIDTH}}] {progress:4.0%}  {note} "
    if sys.stderr.isatty():
        print(f"\r{line}", end="\n" if progress == 1 else "", file=sys.stderr, flush=True)
    elif int(progress * 5) > int(before * 5):
        print(line.rstrip(), file=sys.stderr, flush=True)

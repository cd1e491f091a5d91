"""What the demo measures: padding, loss, the isolation of packed documents, and speed."""

from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from .. import backends
from ..attention import flashmask_attention
from ..backends import cpu
from ..backends.selfcheck import random_tensors
from ..collator import FlashMaskCollator
from ..masks import FlashMask
from ..packing import PackedBatchSampler
from .model import HEAD_DIM, HEADS, LAYERS, START_TOKEN, Attend, ByteTransformer
from .timing import forward_and_backward, median_seconds
from .training import Batch, bits_per_byte, packed_attention, train

_PADDED_BATCH = 8
_ROUNDING = 1e-3  # in a logit; a leak between documents moves one by about 1

say = partial(print, flush=True)


def train_and_report(texts: list[bytes], seconds: int, tokens: int) -> bool:
    """Returns whether the packed documents stayed apart."""
    paddle.seed(0)
    shuffled = np.random.default_rng(0).permutation(len(texts))
    held_out, documents = _hold_out([_tokenize(texts[number]) for number in shuffled], tokens)
    lengths = [len(document) for document in documents]
    sampler = PackedBatchSampler(lengths, tokens, num_replicas=1, rank=0, too_long="split")
    model, batch = ByteTransformer(), FlashMaskCollator()(held_out)
    weights = sum(int(np.prod(parameter.shape)) for parameter in model.parameters())
    say(f"Training a {LAYERS}-layer byte-level transformer ({weights:,} weights) for {seconds} s, on {_engine()}.")

    loss_before = _held_out_loss(model, batch)
    steps, trained, elapsed = train(model, documents, sampler, seconds)
    say(f"  {steps:,} steps, {trained:,} tokens, {trained / elapsed:,.0f} tokens a second\n")
    _report_padding(lengths, len(sampler), tokens)
    loss_after = _held_out_loss(model, batch)
    say(f"Loss       {loss_before:.2f} -> {loss_after:.2f} bits a byte, on {len(held_out)} held-out documents")
    isolated = _report_isolation(model, batch, held_out)
    _report_speed(model, batch)
    return isolated


def _tokenize(text: bytes) -> np.ndarray:
    return np.concatenate([[START_TOKEN], np.frombuffer(text, np.uint8)], dtype=np.int16)


def _hold_out(documents: list[np.ndarray], tokens: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """One row of two or more documents, cut to fit and at most half of all, and the documents that remain."""
    row: list[np.ndarray] = []
    room = tokens
    while room and len(row) < len(documents) // 2:
        row.append(documents[len(row)][: min(room, tokens // 2)])
        room -= len(row[-1])
    return row, documents[len(row) :]


def _engine() -> str:
    device = paddle.get_device()
    name = backends.names_for(device.partition(":")[0])[0]
    if name == backends.FALLBACK or backends.load(name).unavailable():
        return f"{device} with the portable backend"
    if name == "cpu":
        return f"the cpu backend ({cpu.instruction_set()}, threads: {cpu.thread_count()})"
    return f"{device} with the {name} backend"


def _held_out_loss(model: ByteTransformer, batch: Batch) -> float:
    with paddle.no_grad():
        return float(bits_per_byte(model, batch, packed_attention(batch)))


def _report_padding(lengths: list[int], rows: int, tokens: int) -> None:
    """The comparison takes the same pieces in random batches, each padded only to its own longest."""
    pieces = [min(length - start, tokens) for length in lengths for start in range(0, length, tokens)]
    shuffled = np.random.default_rng(0).permutation(pieces)
    batches = np.split(shuffled, range(_PADDED_BATCH, len(pieces), _PADDED_BATCH))
    real, padded = sum(pieces), sum(len(batch) * int(batch.max()) for batch in batches)
    say(f"Padding    none: {real:,} tokens in {rows:,} rows of up to {tokens:,}, {real / (rows * tokens):.1%} full")
    say(f"           batches of {_PADDED_BATCH}, padded, would hold {padded:,} tokens: {1 - real / padded:.0%} padding")


def _report_isolation(model: ByteTransformer, batch: Batch, documents: list[np.ndarray]) -> bool:
    causal = partial(flashmask_attention, causal=True)
    ids, positions = batch["input_ids"], batch["position_ids"]
    cuts = np.cumsum([len(document) for document in documents])[:-1]
    with paddle.no_grad():
        pairs = zip(np.split(ids, cuts, axis=1), np.split(positions, cuts, axis=1), strict=True)
        alone = np.concatenate([model(*pair, causal).numpy() for pair in pairs], axis=1)
        masked, unmasked = (
            np.abs(model(ids, positions, attend).numpy() - alone).max() for attend in (packed_attention(batch), causal)
        )
    isolated = bool(masked <= _ROUNDING)
    verdict = "equal" if isolated else "FAILED: they differ from"
    say(f"Isolation  the packed documents' logits {verdict} their logits alone (largest difference {masked:.1e})")
    say(f"           without the mask, documents would see each other (largest difference {unmasked:.2g})")
    return isolated


def _report_speed(model: ByteTransformer, batch: Batch) -> None:
    length = batch["input_ids"].shape[1]
    tensors = random_tensors([(1, length, HEADS, HEAD_DIM)] * 4, paddle.float32, None)

    def attention(attend: Attend) -> Tensor:
        return forward_and_backward(attend, tensors)[-1]

    def whole_model(attend: Attend) -> Tensor:
        bits_per_byte(model, batch, attend).backward()
        return model.embedding.weight.grad

    # Paddle starts with one thread. For a fair race it gets as many as our kernel has.
    paddle.base.core.set_num_threads(cpu.thread_count())
    say(f"Speed      forward and backward on {length:,} held-out tokens, against Paddle's dense-mask attention")
    contenders = packed_attention(batch), dense_attention(batch)
    for name, work in (("attention", attention), ("whole model", whole_model)):
        ours, dense = (1000 * median_seconds(partial(work, attend)) for attend in contenders)
        say(f"           {name:12}{ours:8.1f} ms against {dense:7.1f} ms: {dense / ours:.1f} times the speed")


def dense_attention(batch: Batch) -> Attend:
    visible = FlashMask(batch["attn_mask_startend_row_indices"], causal=True).to_dense()
    bias = paddle.to_tensor(np.where(visible, np.float32(0), np.float32(-1e9)))
    return partial(paddle.nn.functional.scaled_dot_product_attention, attn_mask=bias)

"""What the demo measures: padding, loss, the isolation of packed documents, and speed."""

from functools import partial
from itertools import pairwise

import numpy as np
import paddle
from paddle import Tensor

from ... import backends
from ..._core.paddle_compat import set_num_threads
from ...attention import flashmask_attention
from ...backends import cpu
from ...backends.selfcheck import random_tensors
from ...collator import FlashMaskCollator
from ...masks import FlashMask
from ...packing import PackedBatchSampler
from ..timing import forward_and_backward, median_seconds
from .model import HEAD_DIM, HEADS, LAYERS, START_TOKEN, AttentionFunction, ByteTransformer
from .training import Batch, bits_per_byte, packed_attention, train

_PADDED_BATCH_SIZE = 8
_LOGIT_TOLERANCE = 1e-3  # This allows for rounding. A leak between documents moves a logit by about 1.

say = partial(print, flush=True)


def train_and_report(texts: list[bytes], seconds: int, tokens: int) -> bool:
    """Train on rows of ``tokens`` and print each measurement. Return whether the packed documents stayed apart."""
    paddle.seed(0)
    order = np.random.default_rng(0).permutation(len(texts))
    held_out, documents = _hold_out([_tokenize(texts[index]) for index in order], tokens)
    held_out_batch = FlashMaskCollator()(held_out)
    lengths = [len(document) for document in documents]
    sampler = PackedBatchSampler(lengths, tokens, num_replicas=1, rank=0, too_long="split")

    model = ByteTransformer()
    weights = sum(int(np.prod(parameter.shape)) for parameter in model.parameters())
    say(f"Training a {LAYERS}-layer byte-level transformer ({weights:,} weights) for {seconds} s, on {_engine()}.")
    loss_before = _evaluate(model, held_out_batch)
    totals = train(model, documents, sampler, seconds)
    say(f"  {totals.steps:,} steps, {totals.tokens:,} tokens, {totals.tokens / totals.seconds:,.0f} tokens a second\n")

    _report_padding(lengths, len(sampler), tokens)
    loss_after = _evaluate(model, held_out_batch)
    say(f"Loss       {loss_before:.2f} -> {loss_after:.2f} bits a byte, on {len(held_out)} held-out documents")
    isolated = _report_isolation(model, held_out_batch, held_out)
    _report_speed(model, held_out_batch)
    return isolated


def _tokenize(text: bytes) -> np.ndarray:
    """Return the start token, then one token for each byte."""
    return np.concatenate([[START_TOKEN], np.frombuffer(text, np.uint8)], dtype=np.int16)


def _hold_out(documents: list[np.ndarray], tokens: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the first documents, cut to fit one row of ``tokens``, and the documents that remain for training.

    Each is cut to half a row at most, so that the row holds two or more. At least half of the documents remain.
    """
    held_out = []
    room = tokens
    for document in documents[: len(documents) // 2]:
        held_out.append(document[: min(room, tokens // 2)])
        room -= len(held_out[-1])
        if not room:
            break
    return held_out, documents[len(held_out) :]


def _engine() -> str:
    """Describe the device and the backend that attention will run on."""
    device = paddle.get_device()
    candidates = backends.names_for(device.partition(":")[0])
    backend = next(name for name in candidates if not backends.load(name).unavailable())
    if backend == "cpu":
        return f"the cpu backend ({cpu.instruction_set()}, threads: {cpu.thread_count()})"
    return f"{device} with the {backend} backend"


def _evaluate(model: ByteTransformer, batch: Batch) -> float:
    """Return the model's loss on a batch, in bits a byte."""
    with paddle.no_grad():
        return float(bits_per_byte(model, batch, packed_attention(batch)))


def _report_padding(lengths: list[int], rows: int, tokens: int) -> None:
    """Print how full the packed rows are, beside the same pieces in random batches, each padded to its longest."""
    piece_lengths = [min(length - start, tokens) for length in lengths for start in range(0, length, tokens)]
    shuffled = np.random.default_rng(0).permutation(piece_lengths)
    batches = np.split(shuffled, range(_PADDED_BATCH_SIZE, len(shuffled), _PADDED_BATCH_SIZE))
    real = sum(piece_lengths)
    padded = sum(len(batch) * int(batch.max()) for batch in batches)
    say(f"Padding    none: {real:,} tokens in {rows:,} rows of up to {tokens:,}, {real / (rows * tokens):.1%} full")
    say(
        f"           batches of {_PADDED_BATCH_SIZE}, padded, would hold {padded:,} tokens: "
        f"{1 - real / padded:.0%} padding"
    )


def _report_isolation(model: ByteTransformer, batch: Batch, documents: list[np.ndarray]) -> bool:
    """Compare the documents' logits in the packed batch with their logits alone. Return whether they are equal."""
    plain_causal = partial(flashmask_attention, causal=True)
    ids = batch["input_ids"]
    positions = batch["position_ids"]
    bounds = np.cumsum([0, *map(len, documents)])
    with paddle.no_grad():
        each_alone = [
            model(ids[:, start:end], positions[:, start:end], plain_causal).numpy() for start, end in pairwise(bounds)
        ]
        with_mask = model(ids, positions, packed_attention(batch)).numpy()
        without_mask = model(ids, positions, plain_causal).numpy()
    alone = np.concatenate(each_alone, axis=1)
    error = np.abs(with_mask - alone).max()
    leak = np.abs(without_mask - alone).max()

    isolated = bool(error <= _LOGIT_TOLERANCE)
    verdict = "equal" if isolated else "FAILED: they differ from"
    say(f"Isolation  the packed documents' logits {verdict} their logits alone (largest difference {error:.1e})")
    say(f"           without the mask, documents would see each other (largest difference {leak:.2g})")
    return isolated


def _report_speed(model: ByteTransformer, batch: Batch) -> None:
    """Time attention alone and the whole model on this batch, with our attention and with a dense mask."""
    length = batch["input_ids"].shape[1]
    tensors = random_tensors([(1, length, HEADS, HEAD_DIM)] * 4, paddle.float32, None)

    def attention_alone(attend: AttentionFunction) -> Tensor:
        return forward_and_backward(attend, tensors)[-1]

    def whole_model(attend: AttentionFunction) -> Tensor:
        bits_per_byte(model, batch, attend).backward()
        return model.embedding.weight.grad

    # Paddle starts with one thread. For a fair race it gets as many as our kernel has.
    set_num_threads(cpu.thread_count())
    say(f"Speed      forward and backward on {length:,} held-out tokens, against Paddle's dense-mask attention")
    packed = packed_attention(batch)
    dense = dense_attention(batch)
    for name, work in (("attention", attention_alone), ("whole model", whole_model)):
        packed_ms = 1000 * median_seconds(partial(work, packed))
        dense_ms = 1000 * median_seconds(partial(work, dense))
        speedup = dense_ms / packed_ms
        say(f"           {name:12}{packed_ms:8.1f} ms against {dense_ms:7.1f} ms: {speedup:.1f} times the speed")


def dense_attention(batch: Batch) -> AttentionFunction:
    """Return Paddle's own attention, with the batch's document mask as a dense additive array."""
    visible = FlashMask(batch["attn_mask_startend_row_indices"], causal=True).to_dense()
    bias = paddle.to_tensor(np.where(visible, np.float32(0), np.float32(-1e9)))
    return partial(paddle.nn.functional.scaled_dot_product_attention, attn_mask=bias)

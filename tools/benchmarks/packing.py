"""How full `pack_documents` makes its rows, and how long it takes, beside best-fit decreasing in plain Python.

    python tools/benchmarks/packing.py [--growth]

It also gives the fill, the time and the peak memory of `pack_stream`, on streams of two lengths.

`--growth` measures instead what ten times the tokens cost in packing, padding, the collator and the mask builders.
"""

import argparse
import time
import tracemalloc
from bisect import bisect_left, insort
from collections import defaultdict
from functools import partial

import numpy as np
import paddle
from growth import report_growth

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks.gallery import FAMILIES, example

WORKLOADS = [
    ("long-tailed: lognormal(7.5, 1.3)", 32768, lambda rng, count: rng.lognormal(7.5, 1.3, count)),
    ("chat: lognormal(6, 0.6)", 2048, lambda rng, count: rng.lognormal(6, 0.6, count)),
    ("uniform 400 to 1200", 4096, lambda rng, count: rng.uniform(400, 1200, count)),
    ("narrow: normal(300, 50)", 2048, lambda rng, count: rng.normal(300, 50, count)),
]


def best_fit_decreasing(lengths, capacity):
    """The usual packer: each document, longest first, goes to the fullest row that has room for it."""
    rows, rooms, rows_by_room = [], [], defaultdict(list)
    order = np.argsort(-lengths, kind="stable")
    for number, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room, row = capacity, []
            rows.append(row)
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        row.append(number)
        if not rows_by_room[room - length]:
            insort(rooms, room - length)
        rows_by_room[room - length].append(row)
    return rows


def measure(pack, lengths, capacity):
    start = time.perf_counter()
    rows = pack(lengths, capacity)
    return f"{lengths.sum() / (capacity * len(rows)):7.2%} full in {time.perf_counter() - start:4.2f} s"


def measure_stream(documents, capacity=4096):
    """Return a line on `pack_stream` over fresh arrays of lognormal(6, 1.1) lengths. The time includes making them."""

    def fill():
        rng = np.random.default_rng(0)
        samples = (np.ones(1 + int(rng.lognormal(6, 1.1)), np.int64) for _ in range(documents))
        rows = 0
        tokens = 0
        for row in fm.pack_stream(samples, capacity, too_long="split"):
            rows += 1
            tokens += sum(map(len, row))
        return tokens / (capacity * rows)

    start = time.perf_counter()
    share = fill()
    seconds = time.perf_counter() - start
    tracemalloc.start()  # Tracing is slow, so it gets a pass of its own.
    fill()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"rows of {capacity:5}   {share:7.2%} full in {seconds:4.2f} s, at most {peak / 2**20:.1f} MiB"


def data_calls(lengths):
    """Every public function that prepares data, on a batch with one document a row and a fifth of it padding."""
    rows, length, width = len(lengths), lengths[0], lengths[0] * 5 // 4
    real = np.tile(np.arange(width) < length, (rows, 1))
    ids = np.random.default_rng(0).integers(1, 50000, real.shape) * real
    states, samples = paddle.randn([rows, width, 8]), list(ids[:, :length])
    tokens, indices, _, _ = fm.unpad_input(states, real)
    packed = fm.prepare_flashmask_inputs(ids)
    row, positions, ends = (packed[key] for key in ("input_ids", "position_ids", "attn_mask_startend_row_indices"))
    pairs = [{"prompt_ids": each[: length // 2], "answer_ids": np.split(each[length // 2 :], 2)} for each in samples]
    parts = [fm.masks.causal(length)] * rows
    return {
        "for comparison, NumPy's take": partial(states.flatten(0, 1).numpy().take, indices.numpy(), axis=0),
        "pack_documents": partial(fm.pack_documents, lengths, 32768),
        "PackedBatchSampler, one epoch": lambda: list(fm.PackedBatchSampler(lengths, 32768)),
        "pack_stream": lambda: list(fm.pack_stream(samples, 32768)),
        "prepare_flashmask_inputs": partial(fm.prepare_flashmask_inputs, ids, labels=ids),
        "unpad_input": partial(fm.unpad_input, states, real),
        "pad_input": partial(fm.pad_input, tokens, indices, rows, width),
        "index_first_axis": partial(fm.index_first_axis, states.flatten(0, 1), indices),
        "index_put_first_axis": partial(fm.index_put_first_axis, tokens, indices, rows * width),
        "sequence_parallel_pad_inputs": partial(fm.sequence_parallel_pad_inputs, row, positions, 7),
        "cu_seqlens_from_position_ids": partial(fm.cu_seqlens_from_position_ids, positions),
        "collator, samples": partial(fm.FlashMaskCollator(), samples),
        "collator, a padded batch": partial(fm.FlashMaskCollator(), {"input_ids": ids}),
        "collator, preference pairs": partial(fm.FlashMaskCollator("paddlenlp", preference=True), pairs),
        "FlashMask": partial(fm.FlashMask, ends.numpy(), causal=True),
        "masks.join": partial(fm.masks.join, parts),
        "masks.stack": partial(fm.masks.stack, parts),
    } | {f"masks.{family}": partial(example, family, lengths) for family in FAMILIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=1_000_000)
    parser.add_argument("--growth", action="store_true")
    arguments = parser.parse_args()
    if arguments.growth:
        paddle.set_device("cpu")
        report_growth(data_calls)
        return
    for name, capacity, draw in WORKLOADS:
        lengths = draw(np.random.default_rng(0), arguments.documents).clip(16, capacity).astype(np.int64)
        peer, ours = (measure(pack, lengths, capacity) for pack in (best_fit_decreasing, fm.pack_documents))
        print(f"{name:33} rows of {capacity:5}   best fit {peer}   ours {ours}")
    for documents in (arguments.documents // 100, arguments.documents // 10):
        print(f"{f'a stream of {documents}: lognormal(6, 1.1)':40} {measure_stream(documents)}")


if __name__ == "__main__":
    main()

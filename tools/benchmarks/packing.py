"""How full `pack_documents` makes its rows, and how long it takes, beside best-fit decreasing in plain Python.

python tools/benchmarks/packing.py
"""

import argparse
import time
from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np

from paddle_flashmask_npu import pack_documents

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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--documents", type=int, default=1_000_000)
    count = parser.parse_args().documents
    for name, capacity, draw in WORKLOADS:
        lengths = draw(np.random.default_rng(0), count).clip(16, capacity).astype(np.int64)
        peer, ours = (measure(pack, lengths, capacity) for pack in (best_fit_decreasing, pack_documents))
        print(f"{name:33} rows of {capacity:5}   best fit {peer}   ours {ours}")


if __name__ == "__main__":
    main()

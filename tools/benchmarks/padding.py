"""Time our data preparation beside PaddleNLP's way of doing it, on the CPU.

    python tools/benchmarks/padding.py

PaddleNLP's functions are not on PyPI, so the peer is written here with the same Paddle operations: an element-wise
`take_along_axis` to select rows, `put_along_axis` for its gradient, and indexed assignment to put rows back.
"""

import argparse
import statistics
import time

import numpy as np
import paddle

import paddle_flashmask_npu as fm


def spread(rows, width):
    return rows.unsqueeze(1).expand([-1, width])


class PeerSelect(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, table, rows):
        ctx.rows, ctx.shape = rows, table.shape
        return paddle.take_along_axis(table, spread(rows, table.shape[1]), 0)

    @staticmethod
    def backward(ctx, grad):
        return paddle.zeros(ctx.shape, grad.dtype).put_along_axis_(spread(ctx.rows, ctx.shape[1]), grad, 0), None


class PeerPlace(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, values, rows, count):
        ctx.rows = rows
        table = paddle.zeros([count, values.shape[1]], values.dtype)
        table[rows] = values
        return table

    @staticmethod
    def backward(ctx, grad):
        return grad[ctx.rows], None


def peer_unpad(states, mask):
    lengths = mask.sum(-1, dtype="int32")
    rows = mask.flatten().nonzero().flatten()
    bounds = paddle.nn.functional.pad(lengths.cumsum(0), [1, 0])
    return PeerSelect.apply(states.flatten(0, 1), rows), rows, bounds, lengths.max().item()


def peer_pad(tokens, rows, batch, length):
    return PeerPlace.apply(tokens, rows, batch * length).reshape([batch, length, -1])


def peer_prepare(ids, positions):
    mask = (ids != 0).cast("int32")
    column, rows, _, _ = peer_unpad(ids.unsqueeze(-1), mask)
    ends = (mask * mask.sum(1).cumsum(0, dtype="int32").unsqueeze(1)).flatten()
    return {
        "input_ids": column.T.contiguous(),
        "position_ids": PeerSelect.apply(positions.reshape([-1, 1]), rows).T.contiguous(),
        "input_ids_rmpad_rolled": column.T.roll(-1, 1).contiguous(),
        "attn_mask_startend_row_indices": ends.index_select(rows).unsqueeze(0).contiguous(),
        "indices": rows,
    }


def real_tokens(rng, batch, length):
    """Right-padded rows, between a quarter full and full."""
    return np.arange(length) < rng.integers(length // 4, length + 1, (batch, 1))


def prepare_case(rng):
    mask = real_tokens(rng, 64, 4096)
    ids = paddle.to_tensor(rng.integers(1, 50000, mask.shape) * mask)
    positions = paddle.to_tensor(np.arange(4096) * mask)
    keys = list(peer_prepare(ids, positions))

    def run(prepare):
        result = prepare(ids, positions)
        return [result[key] for key in keys]

    return lambda: run(peer_prepare), lambda: run(fm.prepare_flashmask_inputs)


def round_trip_case(rng):
    mask = paddle.to_tensor(real_tokens(rng, 8, 2048).astype(np.int32))
    data = paddle.to_tensor(rng.standard_normal((8, 2048, 1024), np.float32))
    grad = paddle.to_tensor(rng.standard_normal((8, 2048, 1024), np.float32))

    def run(unpad, pad):
        states = data.detach()
        states.stop_gradient = False
        tokens, rows, _, _ = unpad(states, mask)
        padded = pad(tokens, rows, 8, 2048)
        padded.backward(grad)
        return [padded, states.grad]

    return lambda: run(peer_unpad, peer_pad), lambda: run(fm.unpad_input, fm.pad_input)


def seconds(function, warm):
    # A virtual machine takes back memory that was freed while the other side ran, and is slow to hand it out again.
    if warm:
        function()
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(name, peer, ours, repeats, warm):
    for expected, actual in zip(peer(), ours(), strict=True):
        np.testing.assert_array_equal(actual.numpy(), expected.numpy())
    pairs = [(seconds(peer, warm), seconds(ours, warm)) for _ in range(repeats)]
    peer_ms, our_ms = (1000 * statistics.median(times) for times in zip(*pairs, strict=True))
    ratio = statistics.median(theirs / own for theirs, own in pairs)
    print(f"{name:58} PaddleNLP's way {peer_ms:7.1f} ms   ours {our_ms:6.1f} ms   {ratio:4.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--cold", action="store_true", help="leave out the untimed call before each timed one")
    arguments = parser.parse_args()
    repeats, warm = arguments.repeats, not arguments.cold
    paddle.set_device("cpu")
    rng = np.random.default_rng(0)
    compare("prepare_flashmask_inputs, 64 x 4096", *prepare_case(rng), 5 * repeats, warm)
    compare("unpad and pad with backward, 8 x 2048 x 1024 float32", *round_trip_case(rng), repeats, warm)


if __name__ == "__main__":
    main()

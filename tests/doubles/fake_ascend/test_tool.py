"""tools/fake-ascend's releases, and several ranks on the double."""

import os

import pytest

from tests.doubles import fake_ascend
from tests.parallel.launch import launch

pytestmark = [fake_ascend.needed, pytest.mark.slow]

LIST_SYMBOLS = """
import ctypes, contextlib
names = "DropoutGenMask FlashAttentionScore FlashAttentionScoreV2 FlashAttentionVarLenScoreV4".split()
for library in ["libopapi.so", "libopapi_transformer.so"]:
    with contextlib.suppress(OSError):
        print([int(hasattr(ctypes.CDLL(library), "aclnn" + name)) for name in names], end="")
"""


@pytest.mark.parametrize(
    ("cann", "symbols"),
    [("latest", "[1, 1, 1, 1]"), ("8.0", "[1, 1, 1, 0]"), ("split", "[1, 0, 0, 0][0, 1, 1, 1]"), ("missing", "")],
)
def test_each_release_has_its_own_symbols(cann, symbols):
    result = fake_ascend.run_python("-c", LIST_SYMBOLS, cann=cann)
    assert (result.returncode, result.stdout) == (0, symbols), result.stderr


def test_ranks_talk_as_over_hccl():
    outputs = launch(2, ["-m", __name__], env={"PADDLE_DISTRI_BACKEND": "xccl"}, timeout=600)
    assert all("rank done" in output for output in outputs)


def check_transfers(rank):
    import paddle
    import paddle.distributed as dist

    def mine(dtype="float32"):
        return paddle.to_tensor([1 + rank, 10 * rank]).cast(dtype)

    def values(tensor):
        return tensor.cast("float32").tolist()

    for dtype in ("float32", "bfloat16", "int64"):
        total, gathered = mine(dtype), []
        dist.all_reduce(total)
        dist.all_gather(gathered, mine(dtype))
        assert [values(total), *map(values, gathered)] == [[3, 10], [1, 0], [2, 10]]
    shared, part = mine(), paddle.empty([1])
    dist.broadcast(shared, 1)
    dist.stream.reduce_scatter(part, mine(), op=dist.ReduceOp.MAX)
    assert (values(shared), values(part)) == ([2, 10], [[2], [10]][rank])

    sent, received = mine(), paddle.empty([2])
    steps = [(dist.isend, sent), (dist.irecv, received)]
    for task in [start(tensor, 1 - rank) for start, tensor in (steps[::-1] if rank else steps)]:
        task.wait()
    assert values(received) == [2 - rank, 10 - 10 * rank]

    # A send lasts until it is received, so when both ranks only send, neither ever finishes.
    os.environ["HCCL_EXEC_TIMEOUT"] = "1"
    dist.send(sent, 1 - rank)
    with pytest.raises(OSError, match="CustomDevice error"):
        paddle.device.synchronize()


if __name__ == "__main__":
    os.environ.update(FLAGS_selected_npus=os.environ["PADDLE_TRAINER_ID"])
    from paddle.distributed import get_rank, init_parallel_env

    init_parallel_env()
    check_transfers(get_rank())
    print("rank done")

"""The in-process double must fail on the mistakes that it is there to catch."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from .process_group import CommunicationError, FakeProcessGroup


@pytest.fixture(autouse=True)
def _on_the_cpu_only(device):
    if device != "cpu":
        pytest.skip("this double moves only host memory")


def open_group(group):
    dist.stream.all_gather(paddle.zeros([group.nranks]), paddle.zeros([1]), group, sync_op=False).wait()


def post(group, tensor):
    """Rank 0 sends to rank 1."""
    open_group(group)
    return (dist.irecv if group.rank else dist.isend)(tensor, group.ranks[1 - group.rank], group)


def test_data_arrives_only_with_the_wait():
    def rank(group):
        tensor = paddle.full([2], 7.0 - group.rank)
        task = post(group, tensor)
        before = tensor.numpy()
        task.wait()
        return before, tensor.tolist()

    before, after = FakeProcessGroup(2).run(rank)[1]
    assert np.isnan(before).all() and after == [7, 7]


def unmatched(group):
    open_group(group)
    if group.rank == 0:
        dist.isend(paddle.ones([1]), group.ranks[1], group).wait()


def both_send_first(group):
    open_group(group)
    for task in [op(paddle.ones([1]), group.ranks[1 - group.rank], group) for op in (dist.isend, dist.irecv)]:
        task.wait()


def touched_on(culprit):
    def rank(group):
        tensor = paddle.ones([1])
        task = post(group, tensor)
        if group.rank == culprit:
            tensor.fill_(2.0)
        task.wait()

    return rank


@pytest.mark.parametrize(
    ("rank", "message"),
    [
        (unmatched, "unmatched or misordered"),
        (both_send_first, "unmatched or misordered"),
        (touched_on(0), "input changed before its wait"),
        (touched_on(1), "output written before its wait"),
        (lambda group: post(group, paddle.ones([1 + group.rank])).wait(), "meets"),
        (lambda group: post(group, paddle.ones([1])), "never waited for"),
        (lambda group: post(group, paddle.ones([2, 3]).T), "contiguous"),
        (lambda group: dist.isend(paddle.ones([1]), group.ranks[1 - group.rank], group), "first call"),
    ],
)
def test_mistakes_are_caught(rank, message):
    with pytest.raises(CommunicationError, match=message):
        FakeProcessGroup(2).run(rank)

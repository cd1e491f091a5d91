"""retain_graph and paddle.grad of one input under context parallelism. This file is also each rank's program.

The ranks are processes, because Paddle crashes when two threads are inside paddle.grad.
"""

import itertools

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from .. import reference
from ..harness import random_inputs, to_numpy
from ..parallel.launch import launch


def check_on_this_rank(algorithm, kv_cache):
    parallel = fm.parallel.ContextParallel(algorithm=algorithm)
    assert parallel.world_size == 2
    plan = parallel.plan(fm.masks.causal(20))
    inputs = random_inputs(np.random.default_rng(0), 20)
    shards = [parallel.shard(x, plan) for x in inputs]
    loss = parallel.attention(*shards, plan, kv_cache=kv_cache).sum()
    (grad_key,) = paddle.grad([loss], [shards[1]], retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()

    causal = reference.window(20, 20, None, 0)
    own = plan.positions(parallel.rank)
    expected = reference.attention(*map(to_numpy, inputs), causal, np.ones(inputs[0].shape)).grads["key"][:, own]
    reference.assert_close(to_numpy(grad_key), expected, "float32")
    reference.assert_close(to_numpy(inputs[1].grad)[:, own], 2 * expected, "float32")


@pytest.mark.slow
def test_two_ranks(device):
    if device != "cpu":
        pytest.skip("the ranks talk through gloo")
    launch(2, ["-m", __name__])


if __name__ == "__main__":
    paddle.distributed.init_parallel_env()
    for case in itertools.product(["ring", "ulysses", "allgather"], [None, "half", "full"]):
        check_on_this_rank(*case)

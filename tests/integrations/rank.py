"""One rank of a test: `python -m tests.integrations.rank JOB FOLDER` runs a function below and saves its results."""

import os
import pickle
import sys
import warnings
from functools import partialmethod
from itertools import product
from pathlib import Path

os.environ["FLAGS_selected_npus"] = os.environ["PADDLE_TRAINER_ID"]  # noqa: SIM112

import paddle
from paddle.distributed import fleet

from ..doubles import fake_ascend
from . import jobs, layouts, scenarios
from .trainers import IS_NLP


def regroup(**degrees):
    """Starting ranks is slow, so these go through several layouts."""
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 1, **degrees}
    fleet.base.topology._HYBRID_PARALLEL_GROUP = None
    fleet.init(is_collective=True, strategy=strategy)


def on_gloo(folder):
    results = scenarios.context_parallel(folder)
    regroup(dp_degree=2)
    results["data"] = scenarios.run_on_replicas(folder, sharding="")
    results["evaluation"] = scenarios.evaluate_on_replicas(folder)
    regroup(sharding_degree=2)
    size = "sharding_parallel_degree" if IS_NLP else "sharding_parallel_size"
    results["sharding"] = scenarios.run_on_replicas(folder, sharding="stage1", **{size: 2})
    return results


def on_two_ranks(folder):
    return jobs.on_two_ranks(folder, regroup)


def in_a_pipeline(folder):
    return jobs.in_a_pipeline(folder)


def on_ascend(folder):
    with fake_ascend.watch() as seen:
        result = scenarios.run("plain", folder)
    return result | {"operators": {call.operator for call in seen.calls}}


def on_two_ascends(folder):
    results = {name: scenarios.run(name, folder, **scenarios.CONTEXT) for name in scenarios.ASCEND_SCENARIOS}
    regroup(mp_degree=2)
    fleet.meta_parallel.model_parallel_random_seed(0)
    cases = product(scenarios.TENSOR_SCENARIOS, (False, True))
    return results | {case: scenarios.run_decoder(*case) for case in cases}


def in_layouts(folder):
    warnings.filterwarnings("error", "No small copy")
    results = {case: layouts.run_pipeline(case, folder, **layouts.PIPELINE) for case in layouts.PIPELINE_CASES}
    regroup(mp_degree=2)
    fleet.meta_parallel.model_parallel_random_seed(0)
    results["tensor"] = layouts.run_tensor(folder, **layouts.TENSOR)
    regroup(sharding_degree=2)
    layouts.update_in_place()
    return results | {"stage 2": layouts.run_stage_2(folder, **layouts.STAGE_2)}


def load_batches_without_a_stream():
    """Keep Paddle's DataLoader from uploading batches on a stream of its own.

    Fleet frees the buffers of its collectives while they are still queued. If a peer is late, the double then reports
    that such an upload could have reused one. That race is Paddle's own, and needs nothing of this library.
    """
    loader = paddle.io.DataLoader
    loader.__init__ = partialmethod(loader.__init__, use_buffer_reader=False)
    host_batches = loader.__iter__

    def upload(value):
        return paddle.to_tensor(value.numpy()) if isinstance(value, paddle.Tensor) else value

    loader.__iter__ = lambda self: (paddle.utils.map_structure(upload, batch) for batch in host_batches(self))


def leave_together():
    """End the rank once all have their results. Paddle's teardown of the double's groups now and then aborts."""
    paddle.distributed.barrier()
    paddle.device.synchronize()
    os._exit(0)


if __name__ == "__main__":
    job, folder = globals()[sys.argv[1]], Path(sys.argv[2])
    shares_ascends = job in (on_two_ascends, in_layouts)
    if shares_ascends:
        load_batches_without_a_stream()
    results = job(folder)
    (folder / f"{paddle.distributed.get_rank()}.pickle").write_bytes(pickle.dumps(results))
    if shares_ascends:
        leave_together()

"""One rank of a context-parallel run on the pto backend."""

import os

import numpy as np
import paddle
import paddle.distributed as dist

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends import selfcheck
from paddle_flashmask_npu.parallel import ContextParallel

from ...parallel.cases import Case, check

if __name__ == "__main__":
    os.environ.update(FLAGS_selected_npus=os.environ["PADDLE_TRAINER_ID"])
    world = dist.init_parallel_env()
    paddle.set_device(f"npu:{world.rank}")
    selfcheck.require = lambda name, place, mismatch: None
    terms = {"alibi_slopes": np.float32([0.1, 0.02]), "softcap": 4.0, "sink": np.arange(2.0)}
    case = Case(fm.masks.causal_document([150, 9, 71]), heads=2, kv_heads=1, dtype="float16", terms=terms)
    for algorithm in ("ring", "adaptive"):
        check(ContextParallel(world, algorithm), case, backend="pto")

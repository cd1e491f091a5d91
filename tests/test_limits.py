"""Each limit is refused before anything of that size is allocated."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource, numpy as np, paddle, paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import make_plan

def huge(value, *shape):
    return np.broadcast_to(value, shape)

long, wide = paddle.empty([1, 2**24 + 1, 1, 1]), paddle.zeros([1, 1, 1, 1025])
blocks, names = paddle.zeros([1, 1, 1], "int32"), [getattr(fm, name) for name in fm.__all__]
calls = '''
fm.flashmask_attention(long, long, long)
fm.flashmask_attention(wide, wide, wide)
fm.varlen_attention(long[0], long[0], long[0], [0, 1], [0, 1])
fm.nsa_selected_attention(wide[0], wide[0], wide[0], blocks, [0, 1], [0, 1], block_size=1)
fm.NativeSparseAttention(2**20, 1)
fm.FlashMask(huge(1, 1, 2**33), causal=True)
fm.FlashMask([[1]], causal=True, num_queries=2**33)
fm.FlashMask.from_dense(huge(True, 2**16, 2**16))
fm.masks.causal(2**16).to_dense()
fm.FlashMask.from_function(lambda b, h, i, j: i & 1 == j & 1, 2**18)
fm.FlashMask.from_ranges(np.arange(2**16).reshape(-1, 2), [(0, 2**20)] * 2**15, 2**20)
fm.masks.tree([-1, -1, *range(2**16)])
fm.masks.stack([fm.FlashMask.from_function(lambda b, h, i, j: i % 2 == 0, 2**10)] * 2**10)
fm.masks.join([fm.masks.causal(2**18), fm.FlashMask.from_function(lambda b, h, i, j: i % 2 == 0, 2**12, 1)]).starts
fm.masks.full(2**16).with_window(0, positions=np.arange(2**16) % 2)
fm.masks.causal(2**33)
fm.masks.causal_document([2**24] * 2**10)
fm.masks.causal_document(huge(1, 2**33))
fm.masks.eviction(huge(1, 2**33))
fm.masks.join([fm.masks.causal(2**16)] * 2**12)
fm.alibi_bias(2**22, 64, "float32")
fm.prepare_flashmask_inputs(huge(1, 2**12, 2**21))
fm.cu_seqlens_from_position_ids(huge(0, 2**33))
fm.sequence_parallel_pad_inputs([[1]], sp_size=2**33)
make_plan(fm.masks.causal(8), 2**33)
'''.strip().splitlines()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28, -1))
for call in calls:
    try:
        eval(call)
        print(call, "was accepted")
    except Exception as error:
        if type(error) is not ValueError:
            print(call, "gave", repr(error))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_limits_are_refused_under_a_memory_cap():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=300)
    assert (done.stdout, done.returncode) == ("", 0), done.stderr

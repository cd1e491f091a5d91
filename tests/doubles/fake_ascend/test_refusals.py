"""Each call here differs from a valid one in one way that CANN's sources forbid."""

import numpy as np
import paddle
import pytest

from tests.doubles import fake_ascend

from .aclnn import Attention, Nsa, Prepared, Refused, View, compressed_mask, normal

pytestmark = [fake_ascend.needed, pytest.mark.slow, pytest.mark.usefixtures("npu")]


def batched(lengths=((6, 6), (6, 6)), **changes):
    return Attention(lengths, packed=False, **changes)


def packed(lengths=((3, 5), (6, 6)), **changes):
    return Attention(lengths, packed=True, **changes)


def wide(keys, **changes):
    return batched([(2, keys)], heads=(1, 1), **changes)


def nsa(lengths=((3, 32),), blocks=(0, 1), heads=(4, 2), **changes):
    return Nsa(lengths, np.tile(blocks, (lengths[0][0], heads[1], 1)), heads=heads, **changes)


def band(before, after):
    return {"mode": 4, "mask": compressed_mask(), "before": before, "after": after}


def zeros(*shape, dtype="bool"):
    return paddle.zeros(shape, dtype)


BOTH_DIRECTIONS = {
    "key is null": lambda: batched(key=None),
    "headNum is 2": lambda: batched(head_num=2),
    "not a multiple of 3 key heads": lambda: batched(heads=(4, 3)),
    "257 heads": lambda: batched(heads=(257, 1)),
    "head dim 513": lambda: batched(dims=(513, 8)),
    "value dim 9 exceeds": lambda: batched(dims=(8, 9)),
    "key has dtype 1": lambda: batched(key=zeros(2, 6, 2, 8, dtype="float16")),
    "softmaxMax has shape": lambda: batched(max=zeros(2, 6, 4, 8, dtype="float32")),
    "query has 3 axes": lambda: packed(layout="BSND"),
    "keepProb is 0,": lambda: batched(keep=0.0),
    "beyond 32 bits": lambda: batched(before=2**63 - 1),
    "sparseMode 7 doesn't exist": lambda: batched(mode=7),
    "sparseMode 5 doesn't exist": lambda: packed(mode=5),
    r"not \[2048, 2048\]": lambda: batched(mode=2, mask=zeros(6, 6)),
    r"not \[3072, 2048\]": lambda: batched(mode=6, mask=compressed_mask(), prefix=[1, 1]),
    "attenMask has dtype 0": lambda: batched(mask=zeros(6, 6, dtype="float32")),
    "doesn't fit 2 batched": lambda: batched(mask=zeros(1, 4, 6, 6)),
    "doesn't fit 2 packed": lambda: packed(mask=zeros(2, 1, 6, 6)),
    "leave nothing visible": lambda: batched(**band(2, -3)),
    "needs Sq <= Skv": lambda: packed([(5, 3)], mode=3, mask=compressed_mask()),
    "needs preTokens >=": lambda: packed(**band(-1, 3)),
    "needs Sq - nextTokens <= Skv": lambda: packed(**band(3, -1)),
    r"prefix\[0\] is 1, outside \[2, 5\]": lambda: packed(mode=6, mask=compressed_mask(True), prefix=[1, 0]),
    "prefix has 1 values": lambda: packed(mode=6, mask=compressed_mask(True), prefix=[2]),
    "lengths fall": lambda: packed(query_ends=[9, 3]),
    "has queries and no keys": lambda: packed(key_ends=[0, 11]),
    "add up to 10 queries": lambda: packed(query_ends=[3, 10]),
    "2049 sequences": lambda: packed([(1, 1)] * 2049),
    "pseType must be 1": lambda: batched(pse_type=0),
    "pse has dtype 0, not 1": lambda: batched(dtype="float16", pse=normal(0, [2, 4, 6, 6])),
    r"pse has shape \[2, 1, 6, 6\]": lambda: batched(pse=normal(0, [2, 1, 6, 6])),
    "needs Sq == Skv": lambda: packed(pse=normal(0, [4]), pse_type=2),
    "ignored without the other": lambda: batched(pse=normal(0, [4]), pse_type=2, starts=([1], None)),
    "empty sequence rules out": lambda: packed([(0, 0), (6, 6)], pse=normal(0, [4]), pse_type=2),
    "needs a causal mask": lambda: packed([(6, 6)], pse=normal(0, [1, 4, 1024, 6])),
    "dropMask has 35 bytes, and needs 36": lambda: batched(keep=0.5, drop=zeros(35, dtype="uint8")),
    "attenMask has 65537 bytes": lambda: wide(65537, mask=zeros(2, 65537)),
    "pse has 65540 bytes": lambda: wide(16385, pse=normal(0, [1, 1, 2, 16385])),
    "pse has 65538 bytes": lambda: wide(32769, dtype="float16", pse=normal(0, [1, 1, 2, 32769], "float16")),
    "dropMask has 65539 bytes": lambda: wide(65539, keep=0.5, drop=zeros(2**15, dtype="uint8")),
    "dropMask has 65537 bytes": lambda: wide(8 * 65537, keep=0.5, drop=zeros(2**18, dtype="uint8")),
    "float16 or bfloat16": lambda: nsa(dtype="float32"),
    "not 192 and 128": lambda: nsa(dims=(128, 128)),
    "32 a group": lambda: nsa(heads=(33, 1)),
    "not 0 or 2": lambda: nsa(mode=3),
    "selectedBlockSize is 8": lambda: nsa(block_size=8),
    "selectedBlockCount is 33": lambda: nsa(blocks=range(33)),
    "has 40 keys": lambda: nsa([(3, 40)]),
    "has 16 keys": lambda: nsa([(3, 16)]),
}
FORWARD = {r"must be \[n, 1, 1\] forward": lambda: packed(pse=normal(0, [4 * 51]))}
BACKWARD = {
    r"preTokens \+ nextTokens > 0": lambda: packed(**band(0, 0)),
    "attenMask has 65568 bytes": lambda: wide(65568, mask=zeros(2, 65568)),
    "dropMask is null": lambda: batched(keep=0.5),
    r"\[n\] backward": lambda: packed(pse=normal(0, [4 * 51, 1, 1])),
    "only bool": lambda: nsa(mode=2, mask=zeros(1, 1, dtype="uint8")),
}


@pytest.mark.parametrize("message", BOTH_DIRECTIONS | FORWARD | BACKWARD)
def test_bad_arguments_are_refused(message):
    call = (BOTH_DIRECTIONS | FORWARD | BACKWARD)[message]()
    with fake_ascend.watch() as seen:
        for direction, only_there in [(call.forward, FORWARD), (call.backward, BACKWARD)]:
            if message in BOTH_DIRECTIONS | only_there:
                with pytest.raises(Refused, match=message):
                    direction()
            else:
                direction().launch()
    assert seen.leaked_handles == 0


def hiding_row_2():
    return paddle.to_tensor(np.arange(36).reshape(6, 6) // 6 == 2)


def with_statistics(call, largest):
    call.max, call.sum = (
        paddle.to_tensor(np.broadcast_to(largest, call.max.shape), "float32"),
        paddle.ones_like(call.sum),
    )
    return call


FAULTS = {
    "row 0 of the compressed attenMask": lambda: batched(mode=2, mask=~compressed_mask()).forward,
    "row 2048 of the compressed": lambda: (
        batched(mode=6, prefix=[1, 1], mask=paddle.concat([compressed_mask(), zeros(1024, 2048)])).forward
    ),
    "needs innerPrecise 2": lambda: batched(mask=hiding_row_2()).forward,
    "packed sequences don't support": lambda: packed(mask=hiding_row_2(), inner_precise=2).forward,
    "may skip": lambda: batched(mask=zeros(6, 6), after=0).forward,
    "softmaxMax -inf": lambda: with_statistics(batched(), -np.inf).backward,
    "lanes of a row's statistics differ": lambda: with_statistics(batched(), np.arange(8)).backward,
    "topkIndices holds -1": lambda: nsa(blocks=(0, -1)).forward,
    "topkIndices holds 2": lambda: nsa(blocks=(0, 2)).forward,
    "only later blocks": lambda: nsa(blocks=(1,), mode=2, mask=zeros(1, 1)).forward,
    "must list the blocks 0 to 0 in order": lambda: nsa(blocks=(1, 0), mode=2).backward,
    "row 31 lists a later block": lambda: Nsa([(32, 48)], [[[0, 1 + i // 31]] * 2 for i in range(32)], mode=2).backward,
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_contents_fail_the_next_wait(message):
    direction = FAULTS[message]()
    direction().launch()
    with fake_ascend.watch() as seen, pytest.raises(OSError, match="CustomDevice error"):
        paddle.device.synchronize()
    assert len(seen.faults) == 1
    assert message in seen.faults[0]


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("buffer ends after 1532", {"offset": 1, "storage": [385]}),
        ("reaches element 385 of a storage of 384", {"offset": 1}),
        ("not in live device memory", {"address": 4096}),
    ],
)
def test_views_stay_inside_their_buffers(message, changes):
    query = normal(0, [2, 6, 4, 8])
    with pytest.raises(Refused, match=message):
        batched(query=View(query, **changes)).forward()


def test_outputs_do_not_overlap():
    call = batched()
    call.out = call.query
    with pytest.raises(Refused, match="out overlaps query"):
        call.forward()


@pytest.mark.parametrize(("message", "probability", "size"), [("prob is 1.5", 1.5, 16), (r"not \[16\]", 0.5, 13)])
def test_bad_dropout_masks_are_refused(message, probability, size):
    with pytest.raises(Refused, match=message):
        Prepared("DropoutGenMask", [100], probability, 0, 0, zeros(size, dtype="uint8"))

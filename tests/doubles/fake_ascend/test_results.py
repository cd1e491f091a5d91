"""The stand-in operators against NumPy in float64."""

import numpy as np
import paddle
import pytest

from tests.doubles import fake_ascend

from .aclnn import Attention, Nsa, View, compressed_mask, dropout_mask, host, normal

pytestmark = [fake_ascend.needed, pytest.mark.slow, pytest.mark.usefixtures("npu")]

TOLERANCE = {"FLOAT32": 2e-5, "FLOAT16": 4 * 2.0**-10, "BFLOAT16": 4 * 2.0**-7}
BATCHED, PACKED, SQUARES = [(11, 17)] * 2, [(5, 9), (1, 1), (13, 13), (7, 20)], [(6, 6), (9, 9)]


def expected(q, k, v, dy, scale, visible, bias, kept):
    """One sequence's out, LSE, dq, dk and dv. Tensors are [tokens, heads, dim], and the rest [heads, queries, keys]."""
    group = q.shape[1] // k.shape[1]
    q, dy, k, v = (x.swapaxes(0, 1) for x in (q, dy, k.repeat(group, 1), v.repeat(group, 1)))
    scores = np.where(visible, scale * q @ k.swapaxes(1, 2) + bias, -np.inf)
    lse = np.logaddexp.reduce(scores, -1)
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse)[..., None])
    out = weights * kept @ v
    score_grads = scale * weights * (kept * (dy @ v.swapaxes(1, 2)) - (dy * out).sum(-1, keepdims=True))
    dk, dv = score_grads.swapaxes(1, 2) @ q, (weights * kept).swapaxes(1, 2) @ dy
    dk, dv = (x.reshape(-1, group, *x.shape[1:]).sum(1) for x in (dk, dv))
    return [x.swapaxes(0, 1) for x in (out, lse, score_grads @ k, dk, dv)]


def compare(call, visible=lambda s, i, j, d: True, bias=lambda s, i, j: 0, kept=lambda s: 1, backward_pse=None):
    """Runs both directions. The functions get a sequence's number, its rows, its columns and its Skv - Sq."""
    call.forward().launch()
    call.pse = call.pse if backward_pse is None else backward_pse
    call.backward().launch()
    names = ("query", "key", "value", "dy", "out", "dq", "dk", "dv")
    q, k, v, dy, out, dq, dk, dv = (x.reshape(-1, *x.shape[-2:]) for x in (host(getattr(call, n)) for n in names))
    lse = (host(call.max) + np.log(host(call.sum))).reshape(len(q), -1, 8)
    for s, (queries, keys) in enumerate(call.lengths):
        rows = slice(call.query_ends[s] - queries, call.query_ends[s])
        columns = slice(call.key_ends[s] - keys, call.key_ends[s])
        i, j = np.ogrid[:queries, :keys]
        terms = visible(s, i, j, keys - queries), bias(s, i, j), kept(s)
        wanted = expected(q[rows], k[columns], v[columns], dy[rows], call.scale, *terms)
        own_lse = lse[rows] if isinstance(call, Nsa) else lse[rows].reshape(-1, queries, 8).swapaxes(0, 1)
        np.testing.assert_allclose(own_lse.T, [np.maximum(wanted.pop(1), np.finfo("f").min).T] * 8, 1e-5, 1e-5)
        for result, reference in zip((out[rows], dq[rows], dk[columns], dv[columns]), wanted, strict=True):
            limit = TOLERANCE[call.query.dtype.name] * max(1, np.abs(reference).max())
            np.testing.assert_allclose(result, reference, 0, limit)


both_layouts = pytest.mark.parametrize(("packed", "lengths"), [(False, BATCHED), (True, PACKED)], ids=["BSND", "TND"])


@both_layouts
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize(
    ("mode", "visible"),
    [
        (2, lambda s, i, j, d: j <= i),
        (3, lambda s, i, j, d: j <= i + d),
        (4, lambda s, i, j, d: (j - i - d >= -3) & (j - i - d <= 1)),
    ],
)
def test_compressed_modes(packed, lengths, dtype, mode, visible):
    options = {"mode": mode, "mask": compressed_mask(), "before": 3, "after": 1}
    compare(Attention(lengths, packed=packed, dtype=dtype, dims=(12, 5), **options), visible)


@both_layouts
def test_every_mode_is_full_attention_without_a_mask(packed, lengths):
    compare(Attention(lengths, packed=packed, mode=4, before=0, after=0))


@both_layouts
def test_prefix(packed, lengths):
    prefix = [keys - queries // 2 for queries, keys in lengths]
    call = Attention(lengths, packed=packed, mode=6, mask=compressed_mask(prefix=True), prefix=prefix)
    compare(call, lambda s, i, j, d: (j <= i + d) | (j < prefix[s]))


def test_modes_with_one_band():
    lengths = [(4, 9), (6, 6), (5, 12)]
    call = Attention(lengths, packed=True, mode=7, mask=compressed_mask(), before=12, after=-2)
    compare(call, lambda s, i, j, d: j <= i + d - 2 * (s == 2))
    call = Attention(lengths, packed=True, mode=8, mask=compressed_mask(), before=9, after=-2)
    compare(call, lambda s, i, j, d: j <= i + (d - 2) * (s == 0))


@pytest.mark.parametrize("leading", [(), (1, 1), (2, 1), (2, 4)])
def test_dense_masks_with_a_row_that_sees_nothing(leading):
    hidden = np.random.default_rng(0).random((*leading, 11, 17)) < 0.6
    hidden[..., 4, :] = True
    call = Attention(BATCHED, packed=False, mode=1, mask=paddle.to_tensor(hidden), inner_precise=2)
    compare(call, lambda s, i, j, d: ~np.broadcast_to(hidden, (2, 4, 11, 17))[s])
    assert (host(call.sum)[:, :, 4] == np.finfo("f").max).all()


def test_packed_sequences_share_the_top_left_of_one_dense_mask():
    hidden = np.random.default_rng(0).random((13, 20)) < 0.6
    hidden[:, 0] = False
    call = Attention(PACKED, packed=True, mask=paddle.to_tensor(hidden.astype("uint8")))
    compare(call, lambda s, i, j, d: ~hidden[i, j])


@pytest.mark.parametrize(("packed", "lengths"), [(False, [(9, 9)] * 2), (True, SQUARES)])
@pytest.mark.parametrize(("pse_type", "shape"), [(2, [4]), (3, [2, 4])])
def test_alibi(packed, lengths, pse_type, shape):
    pse = normal(5, shape).abs()
    slopes = np.broadcast_to(host(pse), (2, 4))[..., None, None]
    call = Attention(lengths, packed=packed, pse=pse, pse_type=pse_type, starts=([7], [3]))
    compare(call, bias=lambda s, i, j: -slopes[s] * abs(j + 3 - i - 7) ** (1 if pse_type == 2 else 0.5))


def test_alibi_offsets_reach_only_the_band_in_mode_8():
    options = {"pse": paddle.full([4], 0.5), "pse_type": 2, "starts": ([5], [0]), "mask": compressed_mask()}
    call = Attention([(4, 9), (6, 6)], packed=True, mode=8, before=9, after=0, **options)
    compare(call, lambda s, i, j, d: j <= i + d, lambda s, i, j: -0.5 * abs(j - i - 5 * (s == 0)))


@pytest.mark.parametrize(("pse_type", "factor"), [(None, 0.3), (1, 0.3), (0, 1)])
@pytest.mark.parametrize("shape", [(2, 4, 11, 17), (1, 4, 11, 17), (2, 4, 1, 17)])
def test_bias(pse_type, factor, shape):
    call = Attention(BATCHED, packed=False, pse=normal(5, shape), pse_type=pse_type)
    compare(call, bias=lambda s, i, j: factor * host(call.pse)[s % shape[0]])


def test_packed_bias():
    pse = normal(5, [4 * (36 + 81)])
    parts = np.split(host(pse), [4 * 36])
    call = Attention(SQUARES, packed=True, pse=pse.reshape([-1, 1, 1]), pse_type=0)
    compare(call, bias=lambda s, i, j: parts[s].reshape(4, *SQUARES[s]), backward_pse=pse)


@pytest.mark.parametrize(("packed", "lengths"), [(False, [(1030, 1030)]), (True, [(6, 6), (1030, 1030)])])
def test_compressed_alibi(packed, lengths):
    last_rows = -abs(np.arange(1030) - np.arange(6, 1030)[:, None]) / 8
    options = {"pse": paddle.to_tensor(last_rows[None, None], "float32"), "pse_type": 0, "mask": compressed_mask()}
    call = Attention(lengths, packed=packed, heads=(1, 1), mode=2, **options)
    compare(call, lambda s, i, j, d: j <= i, lambda s, i, j: (j - i) / 8)


@both_layouts
def test_dropout(packed, lengths):
    sizes = 4 * np.prod(lengths, 1)
    drop = dropout_mask(int(sizes.sum()), 0.25)
    bits = np.split(np.unpackbits(drop.numpy(), bitorder="little"), sizes.cumsum())
    call = Attention(lengths, packed=packed, drop=drop, keep=0.75)
    compare(call, kept=lambda s: bits[s].reshape(4, *lengths[s]) / 0.75)


def test_dropout_masks_depend_on_seed_and_offset_alone():
    first, again, *others = (dropout_mask(2**16, 0.25, *key).numpy() for key in [(1, 0), (1, 0), (2, 0), (1, 4)])
    assert np.unpackbits(first).mean() == pytest.approx(0.75, abs=0.01)
    assert (first == again).all()
    assert all(np.unpackbits(first ^ other).mean() == pytest.approx(0.375, abs=0.01) for other in others)


@pytest.mark.parametrize(("layout", "axes"), [("BNSD", (0, 2, 1, 3)), ("BSH", (0, 1, 2, 3)), ("SBH", (1, 0, 2, 3))])
def test_other_layouts_as_strided_views(layout, axes):
    plain = Attention(BATCHED, packed=False)
    plain.forward().launch()
    call = Attention(BATCHED, packed=False, layout=layout)
    tensors = {name: getattr(call, name) for name in ("query", "key", "value", "out")}
    for name, tensor in tensors.items():
        shape, strides = ([values[axis] for axis in axes] for values in (tensor.shape, tensor.strides))
        if "H" in layout:
            shape, strides = [*shape[:2], shape[2] * shape[3]], [*strides[:2], 1]
        setattr(call, name, View(tensor, shape=shape, strides=strides))
    call.forward().launch()
    np.testing.assert_array_equal(host(tensors["out"]), host(plain.out))


def test_undefined_outputs_are_poisoned():
    call = Attention([(5, 7)], packed=True, query_ends=[3], key_ends=[4])
    for name in ("out", "max", "dq", "dk"):
        setattr(call, name, paddle.zeros_like(getattr(call, name)))
    call.softmax, call.dpse = paddle.zeros([1]), paddle.zeros([1])
    call.forward().launch()
    call.backward().launch()
    for tensor, defined in [
        (call.out, 3),
        (call.max, 3),
        (call.dq, 3),
        (call.dk, 4),
        (call.softmax, 0),
        (call.dpse, 0),
    ]:
        assert np.isfinite(host(tensor)[:defined]).all()
        assert np.isnan(host(tensor)[defined:]).all()


@pytest.mark.parametrize(("dtype", "mode"), [("bfloat16", 2), ("float16", 0)])
def test_nsa(dtype, mode):
    topk = np.tile([0, 1], (45, 2, 1))
    topk[32:40] = [[2, 0], [1, 2]]
    call = Nsa([(40, 48), (5, 64)], topk, dtype=dtype, mode=mode, mask=paddle.ones([1, 1], "bool"))

    def visible(s, i, j, d):
        lists = np.split(topk, [40])[s].repeat(2, 1).swapaxes(0, 1)
        return (lists[..., None] == j // 16).any(2) & ((j <= i) | (mode == 0))

    compare(call, visible)


def test_nsa_forward_is_two_way_without_a_mask_but_backward_is_not():
    calls = [Nsa([(3, 16)], np.zeros((3, 2, 1)), mode=mode) for mode in (0, 2)]
    for call in calls:
        call.forward().launch()
        call.backward().launch()
    np.testing.assert_array_equal(host(calls[0].out), host(calls[1].out))
    assert host(calls[0].dv)[3:].any()
    assert not host(calls[1].dv)[3:].any()

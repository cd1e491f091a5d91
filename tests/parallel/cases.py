"""Cases that every rank builds alike, and the check of one rank's results against the float64 reference."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import paddle

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.masks.gallery import FAMILIES, example

from .. import reference
from ..harness import DTYPES, INDEX_FORMS, random_indices, to_numpy
from ..masks.test_value import random_dense

KV_CACHES = (None, "half", "full")
PLACEMENTS = ("contiguous", "zigzag", "zigzag_document", "adaptive")


def strategies(world_size):
    """Options of `ContextParallel` that cover every algorithm, placement and option at this size."""
    options = [{"algorithm": name} for name in ("adaptive", "ring", "allgather", "ulysses")]
    options += [
        {"algorithm": "ulysses", "gather_kv": True, "placement": "zigzag"},
        {"algorithm": "ring", "placement": "contiguous"},
        {"algorithm": "adaptive", "placement": "zigzag_document"},
        {"algorithm": "allgather", "placement": "adaptive"},
    ]
    if world_size % 2 == 0 and world_size > 2:
        options += [
            {"algorithm": "ring", "inner_ring_size": 2},
            {"algorithm": "ring", "ulysses_degree": 2},
            {"algorithm": "adaptive", "ulysses_degree": 2},
        ]
    if world_size % 8 == 0:
        options.append({"algorithm": "ring", "ulysses_degree": 2, "inner_ring_size": 2, "placement": "adaptive"})
    return options


def rounded(array, dtype):
    return to_numpy(paddle.to_tensor(array.astype(np.float32), place="cpu").astype(dtype))


def leaf(array, dtype="float32", *, grad=True):
    tensor = paddle.to_tensor(np.array(array, np.float32))
    tensor = tensor.astype(dtype) if array.size else paddle.empty(array.shape, dtype)
    tensor.stop_gradient = not grad
    return tensor


def numbers(tensor):
    return np.zeros(tensor.shape) if 0 in tensor.shape else to_numpy(tensor)


@dataclass
class Case:
    mask: fm.FlashMask
    visible: np.ndarray | None = None
    batch: int = 1
    heads: int = 4
    kv_heads: int = 2
    dim: int = 8
    value_dim: int = 6
    dtype: str = "float32"
    terms: dict = field(default_factory=dict)
    """Options of attention. The bias and the sink are arrays here."""

    @cached_property
    def arrays(self):
        rng, tokens = np.random.default_rng(1), self.mask.num_keys
        shapes = {
            "query": (self.heads, self.dim),
            "key": (self.kv_heads, self.dim),
            "value": (self.kv_heads, self.value_dim),
            "grad_out": (self.heads, self.value_dim),
        }
        arrays = {name: rng.standard_normal((self.batch, tokens, *shape)) for name, shape in shapes.items()}
        arrays |= {name: self.terms[name] for name in ("bias", "sink") if name in self.terms}
        return {name: rounded(array, self.dtype) for name, array in arrays.items()}

    def expected(self, seed_offset):
        memo = self.__dict__.setdefault("_memo", {})
        if seed_offset not in memo:
            memo[seed_offset] = self._reference(seed_offset)
        return memo[seed_offset]

    def _reference(self, seed_offset):
        terms, tokens, factors = self.terms, self.mask.num_keys, 1.0
        visible = self.mask.to_dense() if self.visible is None else self.visible
        if "block_mask" in terms:
            blocks = reference.dense_from_blocks(terms["block_mask"], tokens, tokens)
            visible = np.logical_and(*(x.repeat(self.heads // x.shape[1], 1) for x in (visible, blocks)))
        if "dropout" in terms:
            heads = terms.get("first_head", 0) + np.arange(self.heads)
            factors = reference.dropout_factors(terms["dropout"], *seed_offset, self.batch, heads, tokens, tokens)
        return reference.attention(
            **self.arrays,
            visible=visible,
            scale=terms.get("softmax_scale"),
            softcap=terms.get("softcap"),
            slopes=terms.get("alibi_slopes"),
            alibi_mode=terms.get("alibi_mode", "linear"),
            factors=factors,
        )

    def leaves(self, own):
        """This rank's inputs by name, and the gradient of its output."""
        leaves = {
            name: leaf(array if name in ("bias", "sink") else array[:, own], self.dtype, grad=name != "grad_out")
            for name, array in self.arrays.items()
        }
        return leaves, leaves.pop("grad_out")


def check(cp, case, plan=None, **options):
    """Run the case on this rank, forward and backward, and compare all that it gets with the reference."""
    plan = plan or cp.plan(case.mask)
    own = plan.positions(cp.rank)
    leaves, grad_out = case.leaves(own)
    out, lse, seed = cp.attention(
        plan=plan, return_softmax_lse=True, return_seed_offset=True, **(case.terms | leaves | options)
    )
    paddle.autograd.backward([out], [grad_out])
    expected = case.expected(tuple(seed.tolist()))
    assert (out.dtype, lse.dtype, lse.stop_gradient) == (grad_out.dtype, paddle.float32, True)
    assert_part(numbers(out), expected.out, own, 1, case.dtype, "the output")
    assert_part(numbers(lse), expected.lse, own, 2, case.dtype, "the LSE")
    for name, tensor in leaves.items():
        what = f"the gradient of {name}"
        if name in ("bias", "sink"):
            shares = cp.gather_forward_split_backward(tensor.grad.unsqueeze(0), 0, sizes=[1] * cp.world_size)
            reference.assert_close(numbers(shares).sum(axis=0), expected.grads[name], case.dtype, what)
        elif len(own):
            assert tensor.grad.dtype == tensor.dtype
            assert_part(numbers(tensor.grad), expected.grads[name], own, 1, case.dtype, what)
    return seed.tolist()


def assert_part(part, whole, own, axis, dtype, what):
    """The tolerance is that of the whole tensor, as on one device."""
    assert part.shape == whole.take(own, axis).shape, what
    patched = whole.copy()
    patched[(slice(None),) * axis + (own,)] = part
    reference.assert_close(patched, whole, dtype, what)


def family_cases(lengths=(19, 3, 30, 1, 14)):
    return [Case(example(family, lengths)) for family in FAMILIES]


def random_case(seed, *, longest=90, with_dropout=True, many_runs=False):
    rng = np.random.default_rng(seed)
    causal, n = INDEX_FORMS[seed % 4]
    batch, kv_heads, group = (int(rng.integers(1, top + 1)) for top in (2, 3, 3))
    heads, tokens = kv_heads * group, int(rng.integers(1, rng.choice([8, longest, longest, 3 * longest])))
    mask_shape = {"batch": rng.choice([1, batch]), "heads": rng.choice([1, kv_heads, heads])}
    indices = random_indices(rng, n, tokens, tokens, **mask_shape)
    window = tuple(rng.integers(0, tokens, 2).tolist()) if rng.random() < 0.3 else (None, None)
    visible = reference.dense_from_indices(indices, causal, tokens) & reference.window(tokens, tokens, *window)

    def some(*sizes):
        return [size if rng.random() < 0.6 else 1 for size in sizes]

    blocks = (*some(batch), rng.choice([1, kv_heads, heads]), *[-(-tokens // 128)] * 2)
    bias_shape = some(batch, heads, tokens, tokens)[rng.integers(0, 3) :]
    terms = {
        "softmax_scale": rng.uniform(0.05, 0.4),
        "dropout": rng.uniform(0.05, 0.5),
        "first_head": int(rng.integers(1, 9)),
        "alibi_slopes": rng.uniform(0, 0.2, (batch, heads) if rng.random() < 0.5 else heads).astype("float32"),
        "alibi_mode": "sqrt",
        "softcap": float(rng.choice([0.5, 3.0])),
        "bias": rng.standard_normal(bias_shape),
        "sink": rng.standard_normal(heads),
        "block_mask": (rng.random(blocks) < 0.8).astype(np.int32),
    }
    terms = {name: term for name, term in terms.items() if rng.random() < 0.4 and (with_dropout or name != "dropout")}
    terms["fixed_seed_offset"] = seed, 0
    mask = fm.FlashMask(indices, causal=causal, window_size=window)
    if many_runs:
        visible = random_dense(rng, mask.shape) & reference.window(tokens, tokens, *window)
        mask = fm.FlashMask.from_dense(visible)
    return Case(mask, visible, batch, heads, kv_heads, dtype=DTYPES[seed % 3], terms=terms)

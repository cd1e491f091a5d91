"""Random inputs and masks, and running attention beside the reference."""

import numpy as np
import paddle

import paddle_flashmask_npu as fm

from . import reference

DTYPES = ("float32", "bfloat16", "float16")
INDEX_FORMS = ((True, 1), (True, 2), (False, 2), (False, 4))


def to_numpy(tensor):
    """float64, from any float dtype."""
    return tensor.detach().astype("float32").numpy().astype(np.float64)


def normal(rng, shape, dtype="float32", *, grad=True):
    tensor = paddle.to_tensor(rng.standard_normal(shape, np.float32)).astype(dtype)
    tensor.stop_gradient = not grad
    return tensor


def random_inputs(rng, queries, keys=None, *, batch=1, heads=2, kv_heads=None, dim=16, value_dim=None, dtype="float32"):
    keys, kv_heads = queries if keys is None else keys, kv_heads or heads
    shapes = (queries, heads, dim), (keys, kv_heads, dim), (keys, kv_heads, value_dim or dim)
    return [normal(rng, (batch, *shape), dtype) for shape in shapes]


def random_indices(rng, n, queries, keys, *, batch=1, heads=1):
    """[batch, heads, keys, n], constant over runs of a random length, so that whole and hidden tiles occur too."""
    run = int(rng.choice([1, 5, 40, 300]))
    indices = rng.integers(0, queries + 3, (batch, heads, keys // run + 1, n))
    return indices.repeat(run, axis=2)[:, :, :keys].astype(np.int32)


def check_attention(inputs, visible, mask=None, **options):
    """Call `flashmask_attention`, and compare its output, LSE and gradients with the reference's under ``visible``."""
    query, key, value = inputs
    dtype = str(query.dtype).removeprefix("paddle.")
    leaves = {"query": query, "key": key, "value": value} | {n: options[n] for n in ("bias", "sink") if n in options}
    paddle.seed(0)  # Or dropout would differ from run to run.
    out, lse, seed = fm.flashmask_attention(*inputs, mask, return_softmax_lse=True, return_seed_offset=True, **options)
    grad_out = normal(np.random.default_rng(0), out.shape, dtype, grad=False)
    wanted = {name: tensor for name, tensor in leaves.items() if not tensor.stop_gradient}
    grads = paddle.grad([out], list(wanted.values()), [grad_out]) if wanted else []

    batch, queries, heads, _ = query.shape
    dropout, slopes = options.get("dropout"), options.get("alibi_slopes")
    if "block_mask" in options:
        blocks = reference.dense_from_blocks(options["block_mask"], queries, key.shape[1])
        visible = _each_head(visible, heads) & _each_head(blocks, heads)
    expected = reference.attention(
        **{name: to_numpy(tensor) for name, tensor in leaves.items()},
        visible=visible,
        grad_out=to_numpy(grad_out),
        scale=options.get("softmax_scale"),
        softcap=options.get("softcap"),
        slopes=None if slopes is None else np.asarray(slopes, np.float64),
        alibi_mode=options.get("alibi_mode", "linear"),
        factors=reference.dropout_factors(dropout, *seed.tolist(), batch, heads, queries, key.shape[1])
        if dropout
        else 1,
    )
    assert (out.dtype, lse.dtype, lse.stop_gradient) == (query.dtype, paddle.float32, True)
    reference.assert_close(to_numpy(out), expected.out, dtype, "the output")
    reference.assert_close(to_numpy(lse), expected.lse, dtype, "the LSE")
    for (name, tensor), grad in zip(wanted.items(), grads, strict=True):
        assert grad.dtype == tensor.dtype
        reference.assert_close(to_numpy(grad), expected.grads[name], dtype, f"the gradient of {name}")


def _each_head(visible, heads):
    return visible if visible.ndim == 2 else visible.repeat(heads // visible.shape[1], axis=1)

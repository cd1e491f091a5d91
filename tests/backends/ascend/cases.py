"""Random masks, positions and limits, small enough that a few dozen tokens take every route."""

import numpy as np

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.backends.ascend.planning.limits import Limits
from paddle_flashmask_npu.masks.flashmask import MAX_TOKENS
from paddle_flashmask_npu.masks.gallery import FAMILIES, example
from paddle_flashmask_npu.masks.positions import whole_positions
from paddle_flashmask_npu.masks.varlen import varlen_mask


def small_limits(rng):
    def some(*values):
        return int(rng.choice(values))

    return Limits(
        tokens=some(24, 2**20, 2**20),
        sequences=some(3, 1024),
        prefix_sequences=some(2, 32),
        mask_area=some(400, 2**20),
        bias_area=some(2000, 2**20),
        dropout_area=some(900, 2**20),
        copied_keys=some(16, 2**18),
        tile=some(4, 8),
        call_cost=some(1, 1, 30, 1000),
        mask_width=some(20, 2**16, 2**16),
        bias_width=some(12, 2**14, 2**14),
    )


def random_mask(rng, longest=60):
    """One plane, with its positions: a family, variable-length sequences, or indices with straight and sloped edges."""
    lengths = rng.integers(1, longest // rng.choice([3, 3, 15]), rng.integers(1, 6))
    window = [MAX_TOKENS if rng.random() < 0.3 else int(side) for side in rng.integers(0, longest // 4, 2)]
    source = rng.integers(3)
    if source == 0:
        bounds = (np.append(0, sizes.cumsum()) for sizes in (lengths, rng.permutation(lengths) - rng.integers(2)))
        return varlen_mask(*bounds, lengths.sum() + rng.integers(3), lengths.sum(), rng.random() < 0.5, window)
    if source == 1:
        mask = example(rng.choice(FAMILIES), lengths.tolist())
    else:
        mask = random_indices_mask(rng, 1, 1, *rng.integers(1, longest, 2))
    mask = mask.with_window(window) if rng.random() < 0.4 else mask
    return mask, whole_positions(mask)


def random_indices_mask(rng, batch, heads, queries, keys):
    causal, n = [(True, 1), (True, 2), (False, 2), (False, 4)][rng.integers(4)]
    run, columns = rng.choice([1, 4, 20, 100]), np.arange(keys)
    first, slope = (rng.integers(0, top, (batch, heads, keys // run + 1, n)) for top in (queries + 2, 2))
    indices = first[:, :, columns // run] + slope[:, :, columns // run] * (columns % run)[:, None]
    return fm.FlashMask(indices, causal=causal, num_queries=int(queries))


def random_part(rng, mask, positions):
    """As a rank of context parallelism might hold: chunks of rows, and chunks of columns in any order."""

    def chunks(size):
        parts = np.array_split(np.arange(size), min(size, rng.choice([2, 4, 9])))
        return [parts[n] for n in rng.permutation(len(parts))[: rng.integers(1, len(parts) + 1)]]

    rows, columns = np.sort(np.concatenate(chunks(mask.num_queries))), np.concatenate(chunks(mask.num_keys))
    return mask.slice(rows, columns), positions.take(rows, columns)


def random_case(rng, batch, mask_heads):
    """A mask for this batch with 1 or ``mask_heads`` heads, and its positions."""
    source = rng.random()
    if source < 0.15:
        shape = (rng.choice([1, batch]), rng.choice([1, mask_heads]), *rng.integers(1, 45, 2))
        live_tiles = (rng.random((*shape[:2], 6, 6)) < 0.6).repeat(8, 2).repeat(8, 3)[..., : shape[2], : shape[3]]
        mask = fm.FlashMask.from_dense(live_tiles & (rng.random(shape) < rng.choice([0.3, 0.9])))
        positions = whole_positions(mask)
    elif source < 0.36:
        mask = random_indices_mask(rng, rng.choice([1, batch]), rng.choice([1, mask_heads]), *rng.integers(1, 40, 2))
        positions = whole_positions(mask)
    else:
        mask, positions = random_mask(rng)
    return random_part(rng, mask, positions) if rng.random() < 0.4 else (mask, positions)

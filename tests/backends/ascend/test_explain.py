import numpy as np
import pytest

import paddle_flashmask_npu as fm

from .cases import random_indices_mask


def test_it_prints_the_route_and_its_costs():
    assert str(fm.explain(fm.masks.causal_blockwise([100, 100, 100, 50]))) == (
        "ascend: 2 calls a pass\n"
        "  1 causal call (sparse mode 3, forward as 2): 3 sequences, 21,425 pairs\n"
        "  1 full call (sparse mode 0): 1 sequence, 10,000 pairs\n"
        "pairs: 31,425 visible, 31,425 computed (1.00 times)\n"
        "mask memory: 4.0 MiB\n"
        "operator's workspace: about 117 MiB"
    )


def test_alibi_and_dropout_change_the_route():
    mask = fm.masks.causal(32768)
    assert fm.explain(mask, alibi=True).calls == 1 < fm.explain(mask, dropout=True, heads=8).calls
    assert "ALiBi as a bias" in str(fm.explain(fm.masks.causal(300, num_queries=1), alibi=True))


def test_a_bias_takes_dense_calls_whose_memory_counts_every_head():
    mask = fm.masks.causal(256)
    one, eight = (fm.explain(mask, bias=True, heads=heads) for heads in (1, 8))
    assert "dense call" in str(one) and "with a bias" in str(one) and eight.mask_bytes > 7 * one.mask_bytes
    assert fm.explain(fm.masks.causal(32768), bias=True, heads=32, dropout=True).mask_bytes <= 256 * 2**20


def test_the_workspace_is_what_canns_own_tiling_code_gave():
    costs = fm.explain(fm.masks.causal(131072), heads=32, kv_heads=8, head_dim=128)
    assert costs.workspace_bytes == pytest.approx(3.3 * 2**30, rel=0.03)


@pytest.mark.parametrize("backend", ["cpu", "triton", "portable"])
def test_other_backends_compute_their_live_tiles(backend):
    documents, whole = (fm.explain(fm.masks.document(lengths), backend) for lengths in ([1000] * 4, [4000]))
    assert documents.visible_pairs < documents.computed_pairs < whole.computed_pairs / 2
    assert whole.computed_pairs == whole.visible_pairs == 4000**2


@pytest.mark.parametrize("seed", range(8))
def test_live_tiles_are_counted_exactly(seed):
    mask = random_indices_mask(np.random.default_rng(seed), 2, 2, 600, 530).with_window((150, 40))
    planes, sides = mask.to_dense().reshape(4, 600, 530), range(0, 600, 256)
    tiles = [plane[i : i + 256, j : j + 256] for plane in planes for i in sides for j in sides]
    live, costs = [tile.size for tile in tiles if tile.any()], fm.explain(mask, "portable")
    assert (costs.calls, costs.computed_pairs) == (len(live), sum(live))


@pytest.mark.parametrize("backend", ["ascend", "pto", "cpu", "paddle", "triton", "portable"])
@pytest.mark.parametrize("seed", range(4))
def test_a_block_mask_hides_pairs_and_saves_work(backend, seed):
    rng = np.random.default_rng(seed)
    mask = [
        fm.masks.causal(530, num_queries=600),
        fm.masks.full(530, num_queries=600),
        random_indices_mask(rng, 2, 2, 600, 530),
        fm.FlashMask.from_dense(rng.random((600, 530)) < 0.3),
    ][seed]
    blocks = rng.random((2, 2, 5, 5)) < 0.6
    blocks[:, :, 2:4] = False
    kept = blocks.repeat(128, axis=2).repeat(128, axis=3)[:, :, :600, :530]
    costs = fm.explain(mask, backend, block_mask=blocks.astype(np.int32))
    all_kept = fm.explain(mask, backend, block_mask=np.ones_like(blocks))
    assert costs.visible_pairs == (mask.to_dense() & kept).sum()
    assert costs.visible_pairs <= costs.computed_pairs < all_kept.computed_pairs
    none_kept = fm.explain(mask, backend, block_mask=np.zeros_like(blocks))
    assert all_kept.computed_pairs >= all_kept.visible_pairs
    empty_tiles = 2 * 2 * 5 if backend == "pto" else 0  # Its kernel writes each strip's zeros through one tile.
    assert (none_kept.visible_pairs, none_kept.computed_pairs) == (0, empty_tiles * 128**2)


@pytest.mark.parametrize(
    ("backend", "options", "instead"),
    [
        ("ascend", {"head_dim": 513}, "portable"),
        ("ascend", {"heads": 257}, "portable"),
        ("pto", {"dropout": True}, "ascend"),
        ("triton", {"head_dim": 257}, "portable"),
        ("paddle", {"bias": True}, "portable"),
    ],
)
def test_a_refused_call_shows_the_backend_that_serves(backend, options, instead):
    costs = fm.explain(fm.masks.causal(9), backend, **options)
    assert costs.backend == instead and costs.route[0].startswith(f"in place of the {backend} backend")


def test_a_million_tokens_take_no_list_of_tiles():
    assert fm.explain(fm.masks.causal(2**20), "cpu").computed_pairs < 1.001 * 2**39


@pytest.mark.parametrize("backend", ["ascend", "cpu"])
@pytest.mark.parametrize("mask", [fm.masks.causal(0), fm.FlashMask([[0, 0, 0]], causal=True)])
def test_a_mask_that_shows_nothing_computes_nothing(mask, backend):
    costs = fm.explain(mask, backend)
    assert costs.computed_pairs == 0 and "0 visible" in str(costs)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": [[1, 2]]}, TypeError, "mask must be a FlashMask"),
        ({"backend": "npu"}, ValueError, "backend must be one of 'cpu', 'ascend'"),
        ({"heads": 0}, ValueError, "heads must be at least 1"),
        ({"mask": fm.FlashMask([[[1], [1]]], causal=True), "heads": 3}, ValueError, "a multiple of the mask's 2"),
        ({"heads": 4, "kv_heads": 3}, ValueError, "a multiple of kv_heads, got 4 and 3"),
        ({"block_mask": [[1]]}, ValueError, r"block_mask must be \[batch, heads, 1, 1\]"),
        ({"block_mask": np.ones((1, 2, 1, 1), bool), "heads": 3}, ValueError, "a multiple of the mask's 2"),
        ({"block_mask": np.ones((1, 0, 1, 1), bool)}, ValueError, "at least one head"),
        ({"dropout": 0.1}, TypeError, "dropout must be True or False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        fm.explain(**{"mask": fm.masks.causal(4)} | arguments)

"""The bounded cache, and what masks keep in it."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_flashmask_npu import masks
from paddle_flashmask_npu._core.cache import LruCache
from paddle_flashmask_npu.masks.immutable import DERIVED_KEPT


def test_the_value_that_was_used_longest_ago_goes_first():
    cache = LruCache(2)
    built = []
    for key in "abacab":
        assert cache.get(key, lambda key=key: built.append(key)) is None
    assert (built, len(cache)) == (list("abcb"), 2)


def test_a_build_may_fail_or_use_the_cache():
    cache = LruCache(1)
    with pytest.raises(ZeroDivisionError):
        cache.get("outer", lambda: 1 / 0)
    assert cache.get("outer", lambda: cache.get("inner", lambda: 1) + 1) == 2
    assert cache.get("outer", lambda: 0) == 2


def test_threads_share_a_cache():
    cache = LruCache(3)
    keys = [masks.causal(length) for length in range(8)]  # Their hash is Python code, in which threads can switch.

    def use(step):
        chosen = [keys[turn * step % len(keys)] for turn in range(1000)]
        return all(cache.get(key, lambda key=key: key.num_keys) == key.num_keys for key in chosen)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(use, (1, 3, 5, 7)))
    finally:
        sys.setswitchinterval(interval)
    assert len(cache) <= 3


def test_a_mask_keeps_only_the_last_things_derived_from_it():
    mask = masks.causal(3)
    kept = [mask.derived(key, object) for key in range(DERIVED_KEPT + 1)]
    assert mask.derived(1, object) is kept[1]
    assert mask.derived(0, object) is not kept[0]

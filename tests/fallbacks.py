"""Marks for tests that expect the slow path. In any other test, a fallback is an error."""

import pytest


def may_fall_back(*reasons):
    """Let a test's calls take the portable backend, but only for a reason that holds one of these patterns."""
    return pytest.mark.filterwarnings(f"ignore:Attention is taking the slow portable path.*({'|'.join(reasons)})")


SOFTCAP = "has no softcap"
BIAS = "no gradient for a bias|takes no bias|dropout with a bias"
WIDE_HEADS = "takes head dims up to"

"""Attention from ordinary Paddle operations, tile by tile. It runs on any device, in memory linear in the length."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["refusal", "unavailable"], "passes": ["backward", "forward"]}
)

"""Tile-skipping Triton kernels for NVIDIA GPUs.

Only `backend` imports Paddle, and it loads on first use. So the kernels, their tables and their launcher serve
any framework that can give an address, strides and a stream.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["backward", "forward", "refusal"], "availability": ["unavailable"]}
)

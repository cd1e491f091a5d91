"""Tile-skipping Triton kernels for NVIDIA GPUs.

A call goes through ``backend.py`` (refusals, and the check at first use), ``adapter.py`` (Paddle's tensors as
addresses), ``passes.py`` (the kernels' arguments, with the tables of ``tables.py``) and ``cuda.py`` (the launch).

From ``passes.py`` on, nothing imports Paddle. So the kernels, their tables and their launcher serve any framework that
can give an address, strides and a stream.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["backward", "forward", "refusal"], "availability": ["unavailable"]}
)

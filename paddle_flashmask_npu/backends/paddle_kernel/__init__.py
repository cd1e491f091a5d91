"""The backend named ``paddle``: Paddle's own FlashMask kernel for NVIDIA GPUs.

Paddle has two versions of it, built on FlashAttention 2 and 3. A call goes through ``backend.py``, which asks
``rules.py`` which version takes it, gets the mask in Paddle's form from ``indices.py`` and ``uploads.py``, and runs the
operators in ``passes.py``.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["backward", "forward", "refusal", "reservation", "unavailable"]}
)

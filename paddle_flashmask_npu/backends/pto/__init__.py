"""Attention on the Ascend 910B, through this package's own kernel, which is written in CANN's PTO tile library.

A call passes through these modules:

1. `backend` decides whether the kernel can take it, and `selfcheck` tries the kernel at its first use.
2. `steps` cuts the mask's live tiles into steps, and `schedule` shares them among the cores. Both need NumPy only.
3. `passes` fills the records of `structs`, and `library` launches the kernel, which `compiler` builds from ``kernel/``.

``kernel/args.h`` explains the words *sweep*, *strip*, *step*, *own* and *other*.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__, submod_attrs={"backend": ["backward", "forward", "refusal", "unavailable"]}
)

"""FlashMask attention, packing and context parallelism for PaddlePaddle.

The public names are listed in ``__init__.pyi``. Each loads on first use, so that the masks import without Paddle.
"""

import lazy_loader

from ._core import old_pickles as _old_pickles

__version__ = "0.2.0"

_old_pickles.register_removed_modules()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

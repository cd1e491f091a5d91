"""Context parallelism, which spreads one sequence over many ranks and gives the one-device result.

The public names are listed in ``__init__.pyi``. Each loads on first use, so that plans need only NumPy.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

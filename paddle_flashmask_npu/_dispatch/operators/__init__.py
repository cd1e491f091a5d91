"""Our backends as the kernels of Paddle's own attention operators.

* ``signatures.py`` lists the operators and their arguments.
* ``kernels.py`` computes them, on Python tensors.
* ``plugin_api.py`` turns Paddle's C++ arguments into Python ones.
* ``bridge.cpp`` turns a Python error into a C++ one.
* ``registration.py`` joins these up, and ``host_copies.py`` saves the kernels from reading a device.
"""

from .host_copies import with_host_copy
from .registration import register_kernels

__all__ = ["register_kernels", "with_host_copy"]

"""Our own C++ kernel, in ``native/``. It takes pointers and strides, so one build serves every Paddle release."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "backend": ["backward", "forward", "refusal"],
        "library": ["instruction_set", "instruction_sets", "thread_count", "unavailable"],
    },
)

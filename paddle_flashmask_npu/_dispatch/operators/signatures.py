"""Paddle's attention operators, and the C++ arguments of each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from paddle import Tensor

from . import kernels

TENSOR = "T"
OPTIONAL_TENSOR = "O"
FLOAT = "f"
BOOL = "b"
INT = "i"
STRING = "s"
RESULT = "R"


class Operator(NamedTuple):
    """One of Paddle's operators. Each string has a letter for each argument, in order."""

    name: str
    inputs: str
    attributes: str
    outputs: str
    kernel: Callable[..., Sequence[Tensor | None]]
    """Takes the inputs and then the attributes, and returns the outputs."""
    required: bool = True
    """False for the operators of Paddle's kernel version 3, which older releases lack."""


OPERATORS = (
    Operator("flashmask_attention", "TTTTO", "fbbbs", "RRRR", kernels.flashmask_attention),
    Operator("flashmask_attention_grad", "TTTTTTTT", "fb", "RRR", kernels.flashmask_attention_grad),
    Operator("flashmask_attention_v2", "TTTTO", "fb", "RR", kernels.flashmask_attention_v2, required=False),
    Operator(
        "flashmask_attention_v2_grad", "TTTTTTOT", "fb", "RRR", kernels.flashmask_attention_v2_grad, required=False
    ),
    Operator("flash_attn", "TTTOO", "fbbbs", "RRRR", kernels.flash_attn),
    Operator("flash_attn_grad", "TTTTTTOT", "fb", "RRR", kernels.flash_attn_grad),
    Operator("flash_attn_v3", "TTTOOOO", "fbiifibbi", "RR", kernels.flash_attn_v3, required=False),
    Operator("flash_attn_v3_grad", "TTTTTT", "fbiifi", "RRR", kernels.flash_attn_v3_grad, required=False),
)
"""In the order of ``bridge.cpp``."""

# How the linker spells a type the first time, and how it refers back to it. It spells f, b and i as we do.
_SPELLINGS = {
    TENSOR: ("RKNS_6TensorE", "S3_"),
    OPTIONAL_TENSOR: ("RKNS_8optionalIS1_EE", "S7_"),
    STRING: ("RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE", ""),
}
# Newer releases end a forward operator with an optional tuple of two or four outputs, which no kernel sees.
_ENDINGS = ("", "NS4_ISt5tupleIJPS1_S9_EEEE", "NS4_ISt5tupleIJPS1_SH_SH_SH_EEEE")


def linker_names(operator: Operator) -> list[str]:
    """Return the names, of which Paddle's library has one if the operator takes the arguments that we expect.

    The linker's name for a C++ function spells out its argument types. A kernel with other ones would crash.
    """
    name = f"_ZN6paddle12experimental{len(operator.name)}{operator.name}E"
    letters = operator.inputs + operator.attributes
    for position, letter in enumerate(letters):
        first_time, later = _SPELLINGS.get(letter, (letter, letter))
        name += later if letter in letters[:position] else first_time
    return [name + ending for ending in _ENDINGS]

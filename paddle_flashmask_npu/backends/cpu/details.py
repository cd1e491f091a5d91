"""What ``flashmask doctor`` says about this machine's CPU kernel."""

from collections.abc import Callable

from .library import instruction_set, instruction_sets, thread_count


def details() -> dict[str, Callable[[], str]]:
    """Return the label of each line, with the function that gives its text or raises for a bad setting."""
    return {"instruction sets": _describe_instruction_sets, "threads": lambda: str(thread_count())}


def _describe_instruction_sets() -> str:
    usable = instruction_sets()
    return f"{', '.join(usable)} (using {instruction_set()})" if usable else "none built"

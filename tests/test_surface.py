"""The public names and signatures are a promise. After adding to them, run ``python -m tests.test_surface``."""

import inspect
from importlib import import_module
from pathlib import Path

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ("", ".masks", ".pylayers", ".parallel", ".integrations.paddlenlp", ".integrations.paddleformers")
FOR_BACKENDS = {"derived"}
MADE_BY_FUNCTIONS = {"Plan"}


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + signature(thing)
    elif inspect.isclass(thing):
        yield name + ("" if thing.__name__ in MADE_BY_FUNCTIONS else signature(thing.__init__))
        for member in sorted({*vars(thing), *inspect.get_annotations(thing)} - FOR_BACKENDS):
            if not member.startswith("_"):
                value = getattr(thing, member, None)
                yield f"{name}.{member}" + (signature(value) if callable(value) else "")
    else:
        yield name


def surface():
    seen = set()
    for suffix in MODULES:
        module = import_module("paddle_flashmask_npu" + suffix)
        for name in module.__all__:
            thing, full_name = getattr(module, name), f"fm{suffix}.{name}"
            yield from [full_name] if thing in seen or name.startswith("Index") else describe(full_name, thing)
            seen.add(thing)


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))

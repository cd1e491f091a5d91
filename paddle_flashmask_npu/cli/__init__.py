"""The ``flashmask`` command. Each subcommand is a module with a ``run`` function, and loads only when it is chosen."""

import argparse
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path

from .. import __version__
from .._core.checks import MAX_TOKENS
from ..masks.gallery import FAMILIES, MANY_RUNS

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The exit status is 0 for success, 1 for a failed check and 2 for bad input."""
    parser = _parser()
    options = vars(parser.parse_args(argv))
    command = options.pop("command")
    if command is None:
        parser.print_help()
        return 0
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a file's or a field's name that the terminal lacks.
    # Paddle says this on import, about a compiler cache that nothing here uses.
    warnings.filterwarnings("ignore", message="No ccache found")
    try:
        return import_module(f".{command}", __name__).run(**options)
    except (ImportError, OSError, ValueError) as error:
        print(f"flashmask {command}: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    """Return the command's parser. A subcommand's options are the arguments of its module's ``run``."""
    parser = argparse.ArgumentParser(
        prog="flashmask", description="Packed training with FlashMask attention, for PaddlePaddle."
    )
    parser.add_argument("--version", action="version", version=f"paddle_flashmask_npu {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, summary, add_options in (
        ("run", "run a command with this package installed in Paddle and its trainers", _add_run_options),
        ("demo", "pack real text, train a small model on it and report what was measured", _add_demo_options),
        ("doctor", "list versions and devices, check each backend and time the mask families", _add_doctor_options),
        ("show", "draw a mask in the terminal or to an image file", _add_show_options),
    ):
        add_options(commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}."))
    return parser


def _add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] COMMAND..."
    parser.add_argument(
        "arguments", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as: paddleformers-cli train sft.yaml"
    )


def _add_demo_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, help="a text, JSONL or JSON file (default: the standard library's docstrings)"
    )
    parser.add_argument(
        "--encoding", help="the file's encoding, such as gbk (default: UTF-8, or UTF-16 with a byte-order mark)"
    )
    parser.add_argument(
        "--field", dest="fields", action="append", metavar="NAME", help="the JSON field with the text; repeat to join"
    )
    parser.add_argument(
        "--paragraphs", action="store_true", help="in a text file, a document ends at a blank line, not at every line"
    )
    parser.add_argument(
        "--seconds", type=_int_between(0, 86400), default=45, help="how long to train (default: %(default)s)"
    )
    parser.add_argument(
        "--tokens", type=_int_between(16, 4096), default=2048, help="the length of a packed row (default: %(default)s)"
    )


def _add_doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--report", type=Path, metavar="FILE", help="also write the output to this file, to attach to a bug report"
    )
    parser.add_argument(
        "--tokens", type=_int_between(64, 2**20), help="the length to time (default: 2048 on a CPU, 16384 elsewhere)"
    )


def _add_show_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "family",
        type=lambda text: text.replace("-", "_"),
        choices=FAMILIES + MANY_RUNS,
        metavar="FAMILY",
        help="%(choices)s",
    )
    parser.add_argument(
        "--lengths",
        type=_int_between(1, MAX_TOKENS),
        nargs="+",
        default=[10, 4, 12, 6],
        metavar="N",
        help="its documents, blocks or buckets; their sum is the mask's length (default: 10 4 12 6)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="write an image, such as mask.png; needs matplotlib"
    )


def _int_between(low: int, high: int) -> Callable[[str], int]:
    """Return an argparse type that accepts the whole numbers from ``low`` to ``high``, both included."""

    def whole_number(text: str) -> int:
        if not (text.isdecimal() and low <= int(text) <= high):
            raise argparse.ArgumentTypeError(f"must be a whole number from {low} to {high}, got {text!r}")
        return int(text)

    return whole_number

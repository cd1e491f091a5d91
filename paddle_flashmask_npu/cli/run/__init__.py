"""``flashmask run``: start a command so that each of its Python processes installs this package when it loads Paddle.

This module only sets the environment and becomes the command. `startup.sitecustomize` then runs in every Python that
inherits the environment, and calls `process.install` in those that import Paddle.
"""

import os
import signal
import sys
from pathlib import Path

STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def run(arguments: list[str]) -> int:
    """Replace this process with the command, so that its signals, streams and exit status are the command's own.

    It returns only if the command can't start, with a shell's status for that: 127 if it is missing, or else 126.
    """
    if arguments[:1] == ["--"]:
        arguments = arguments[1:]
    if not arguments or not arguments[0]:
        raise ValueError("give a command to run, as in: flashmask run paddleformers-cli train sft.yaml")
    put_startup_folder_first()
    # Python ignores these two, and a program inherits what is ignored.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    try:
        os.execvp(arguments[0], arguments)
    except OSError as error:
        advice = "; to run a script, write python before it" if arguments[0].endswith(".py") else ""
        print(f"flashmask run: error: can't run {arguments[0]!r}: {error.strerror}{advice}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126


def put_startup_folder_first() -> None:
    """Make ours the ``sitecustomize`` that each Python started from this process finds."""
    search_path = os.environ.get("PYTHONPATH")
    folders = search_path.split(os.pathsep) if search_path else []
    others = [folder for folder in folders if folder != STARTUP_FOLDER]
    os.environ["PYTHONPATH"] = os.pathsep.join([STARTUP_FOLDER, *others])

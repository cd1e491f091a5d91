import pytest

from paddle_flashmask_npu.cli import main


@pytest.fixture
def flashmask(capsys):
    """Run the command in this process. Gives its exit status, its output and its errors."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run

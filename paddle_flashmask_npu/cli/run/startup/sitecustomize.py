"""Python runs this file as it starts under ``flashmask run``. It waits for Paddle's import, and then installs us.

Any Python 3 may run it, also one that has neither Paddle nor this package. So it imports only what Python has loaded
already, and its annotations are strings.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_WATCHED_PACKAGES = ("paddle", "paddle_flashmask_npu", "paddlefleet", "paddleformers", "paddlenlp")


class _PaddleWatcher:
    """This import hook installs the package once Paddle is loaded, and then takes itself away.

    Often it is a trainer's module, or one of ours, that imports Paddle. That module is then only half loaded, and can't
    be used or mended yet. So the hook waits for the end of the outermost import from any of these packages.
    """

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        """Find a watched module as the other finders would, and add our step to the end of its loading."""
        if name.partition(".")[0] not in _WATCHED_PACKAGES:
            return None
        others = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.has_location and spec.loader is not None:
            run_module = spec.loader.exec_module

            def run_and_install(module: "ModuleType") -> None:
                if self not in sys.meta_path:  # The module was found earlier, and is loaded late or again.
                    return run_module(module)
                sys.meta_path.remove(self)
                try:
                    run_module(module)
                except BaseException:
                    # The program may catch a trainer's error, and go on with the Paddle that the trainer loaded.
                    self._install_or_wait(name != "paddle" and "paddle" in sys.modules)
                    raise
                self._install_or_wait("paddle" in sys.modules)

            spec.loader.exec_module = run_and_install  # type: ignore[method-assign]
        return spec

    def _install_or_wait(self, paddle_is_loaded: bool) -> None:
        if not paddle_is_loaded:
            sys.meta_path.insert(0, self)
            return
        try:
            from paddle_flashmask_npu.cli.run.process import install

            install()
        except Exception as error:
            # A program may catch an Exception from an import, and would then train without us.
            raise SystemExit(
                f"flashmask run: error: can't install paddle_flashmask_npu in {sys.executable}: {error}"
            ) from error


def _run_next_sitecustomize() -> None:
    """Take this folder off the search path, and run the ``sitecustomize`` that this file hides, if there is one."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", this_module)  # The import that runs this file expects an entry.


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _PaddleWatcher())
    _run_next_sitecustomize()

"""A stand-in for PaddleFleet, which can't be installed here. `write` makes a package of that name.

PaddleFleet took in PaddleFormers' modules under its own name, so the stand-in is the installed PaddleFormers with the
name changed. To that it adds a model of the attention class that PaddleFleet's GPT models share.
"""

import re
import shutil
from pathlib import Path


def write(paddleformers: Path, folder: Path) -> None:
    """Write the package ``paddlefleet`` into ``folder``, from PaddleFormers' sources at ``paddleformers``."""
    package = folder / "paddlefleet"
    for source in paddleformers.rglob("*.py"):
        target = package / source.relative_to(paddleformers)
        target.parent.mkdir(parents=True, exist_ok=True)
        # Its own search for PaddleFleet must go on failing.
        text = re.sub(r"\bpaddlefleet\b", "absent_package", source.read_text(encoding="utf-8"))
        target.write_text(re.sub(r"\bpaddleformers\b", "paddlefleet", text), encoding="utf-8")
    (package / "transformer").mkdir()
    (package / "transformer" / "__init__.py").touch()
    shutil.copy(Path(__file__).with_name("dot_product_attention.py"), package / "transformer")

"""The Python examples in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("README*.md")), *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^(?:<!-- run by: (\S+) -->\n)?```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """``(runner, code)`` for each example; ``runner`` is the test file that claims it, or an empty string."""
    return _BLOCK.findall((ROOT / page).read_text(encoding="utf-8"))

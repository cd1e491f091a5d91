"""Draws each mask in the gallery of docs/masks.md from that page's own code:  python -m tools.draw_gallery"""

import re
from pathlib import Path

import numpy as np
from matplotlib.image import imsave

import paddle_flashmask_npu as fm

DOCS = Path(__file__).parent.parent / "docs"
SIDE = 192
# An entry is a picture's link, and then the code that leaves its mask in the variable `mask`.
ENTRY = re.compile(r"\]\((gallery/\w+\.png)\)\n\n```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

for picture, code in ENTRY.findall((DOCS / "masks.md").read_text(encoding="utf-8")):
    namespace = {"fm": fm, "np": np}
    exec(code, namespace)
    visible = namespace["mask"].to_dense()[0, 0]
    zoom = SIDE // len(visible)
    imsave(DOCS / picture, visible.repeat(zoom, axis=0).repeat(zoom, axis=1), cmap="Blues", vmin=-0.1, vmax=1.15)

"""``flashmask show``: draw a mask. NumPy only, so it starts at once."""

import shutil
import sys
from pathlib import Path

import numpy as np

from ..masks import FlashMask
from ..masks.gallery import example
from ..masks.plotting import density

_MOST_CELLS = 32


def run(family: str, lengths: list[int], output: Path | None) -> int:
    mask = example(family, lengths)
    share = mask.visible_pairs / (mask.num_queries * mask.num_keys)
    print(f"{family}: {mask.num_keys:,} tokens, {mask.visible_pairs:,} visible pairs ({share:.1%})")
    if output is None:
        print(_drawing(mask))
    else:
        mask.plot(output)
        print(f"Wrote {output}")
    return 0


def _drawing(mask: FlashMask) -> str:
    shades = "·░▒▓█" if (sys.stdout.encoding or "").lower().startswith("utf") else ".:+*#"
    cells = max(1, min(_MOST_CELLS, shutil.get_terminal_size().columns // 2))
    shares = density(mask, cells, cells)
    # The first and last shades are kept for cells that are wholly hidden and wholly visible.
    levels = np.where(shares == 1, 4, np.ceil(shares * 3)).astype(int)
    # A character is about twice as tall as it is wide.
    glyphs = [f"{shades[0]} ", *(shade * 2 for shade in shades[1:])]
    rows = ["".join(glyphs[level] for level in row).rstrip() for row in levels]
    partly = f"   {shades[1:4]} partly" if len(shares) < mask.num_queries else ""
    return "\n".join([*rows, f"queries run down, keys across:   {shades[4]} visible{partly}   {shades[0]} hidden"])

"""``flashmask show``: draw a mask. It needs only NumPy, so it starts at once."""

import shutil
import sys
from pathlib import Path

import numpy as np

from ..masks import FlashMask
from ..masks.gallery import example
from ..masks.plotting import density

_MAX_PIXELS = 32
# From wholly hidden, through three degrees of partly visible, to wholly visible.
_UNICODE_SHADES = "·░▒▓█"
_ASCII_SHADES = ".:+*#"


def run(family: str, lengths: list[int], output: Path | None) -> int:
    """Draw a typical mask of this family, in the terminal or to the image file ``output``. Return 0."""
    mask = example(family, lengths)
    visible_share = mask.visible_pairs / (mask.num_queries * mask.num_keys)
    print(f"{family}: {mask.num_keys:,} tokens, {mask.visible_pairs:,} visible pairs ({visible_share:.1%})")
    if output is None:
        print(_draw_as_text(mask))
    else:
        mask.plot(output)
        print(f"Wrote {output}")
    return 0


def _draw_as_text(mask: FlashMask) -> str:
    """Return a picture of the mask that fits the terminal, with a legend under it."""
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    hidden, *partly_visible, visible = list(_UNICODE_SHADES if is_unicode else _ASCII_SHADES)
    # A character is about twice as tall as it is wide, so a pixel takes two.
    pixel_of_level = [f"{hidden} ", *(shade * 2 for shade in partly_visible), visible * 2]
    side = max(1, min(_MAX_PIXELS, shutil.get_terminal_size().columns // 2))

    visible_shares = density(mask, side, side)
    levels = np.ceil(visible_shares * len(partly_visible)).astype(int)
    levels[visible_shares == 1] = len(pixel_of_level) - 1
    lines = ["".join(pixel_of_level[level] for level in row).rstrip() for row in levels]

    is_scaled_down = len(levels) < mask.num_queries
    partly_legend = f"   {''.join(partly_visible)} partly" if is_scaled_down else ""
    legend = f"queries run down, keys across:   {visible} visible{partly_legend}   {hidden} hidden"
    return "\n".join([*lines, legend])

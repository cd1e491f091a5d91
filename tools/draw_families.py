"""Draws the picture of the mask families that the README shows:  python tools/draw_families.py docs/families.png"""

import sys

from matplotlib.figure import Figure

from paddle_flashmask_npu.masks import gallery

rows = -(-len(gallery.FAMILIES) // 7)
figure = Figure(figsize=(11, 1.8 * rows), layout="constrained")
axes = figure.subplots(rows, 7).ravel()
for family, ax in zip(gallery.FAMILIES, axes, strict=False):
    gallery.example(family, [40, 64, 24]).plot(ax=ax).set(xticks=[], yticks=[], xlabel="", ylabel="")
    ax.set_title(family, fontsize=10)
for ax in axes[len(gallery.FAMILIES) :]:
    ax.remove()
figure.savefig(sys.argv[1], dpi=90)

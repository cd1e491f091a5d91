"""Whether a call with ALiBi needs `backends.distant_rows`, which waits for the GPU to read the LSE.

The host can tell that most calls don't: a row that sees the key on its own diagonal has a key at distance 0.
"""

import numpy as np

from ...masks import FlashMask
from ...masks.flashmask import column_runs
from ...masks.positions import Positions
from ...masks.tiles import BLOCK
from ..contract import AttentionParams


def may_have_distant_rows(params: AttentionParams) -> bool:
    """Say whether the call has ALiBi, and a row that may see other keys but not the one on its diagonal."""
    if params.alibi_slopes is None:
        return False
    mask = params.mask
    positions = params.positions
    if not mask.derived(("rows see own key", positions), lambda: _rows_see_own_key(mask, positions)):
        return True
    if params.block_mask is None:
        return False
    own_blocks = (positions.diagonal // BLOCK).clip(0, params.block_mask.shape[3] - 1)
    return not params.block_mask[:, :, positions.rows // BLOCK, own_blocks].all()


def _rows_see_own_key(mask: FlashMask, positions: Positions) -> bool:
    """Say whether, in each batch row and head, every row that sees any key sees the one on its diagonal."""
    batch, heads, queries, keys = mask.shape
    # Each key's own row is the one whose diagonal goes through it, or -1.
    by_diagonal = np.argsort(positions.diagonal, kind="stable")
    own_row = by_diagonal.take(positions.diagonal[by_diagonal].searchsorted(positions.columns), mode="clip")
    own_row[positions.diagonal[own_row] != positions.columns] = -1

    # Going down a plane's rows, the number of keys that a row sees steps up at each start and down at each end.
    steps = np.zeros((batch * heads, queries + 1), np.int64)
    sees_own_key = np.zeros(steps.shape, np.bool_)
    for runs in column_runs(mask).parts():
        plane, key = np.divmod(runs.column, keys)
        np.add.at(steps, (plane, runs.start), 1)
        np.add.at(steps, (plane, runs.end), -1)
        row = own_row[key]
        holds_own_row = (runs.start <= row) & (row < runs.end)
        sees_own_key[plane[holds_own_row], row[holds_own_row]] = True
    return bool((sees_own_key | (steps.cumsum(axis=1) == 0)).all())

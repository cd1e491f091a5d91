"""What reading one sample gives."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Segment:
    """The part of a packed row that one sample fills. Rows and bounds count from the sample's own first token."""

    ids: np.ndarray  # [tokens]
    labels: np.ndarray  # [tokens]: what each token should predict
    positions: np.ndarray  # [1, tokens], [3, 1, tokens] or [1, tokens, 3]
    ends: np.ndarray  # [tokens]: the first row that no longer sees each token
    values: dict[str, np.ndarray]  # [tokens, ...] for each of the collator's token_fields and label_fields
    prompt_length: int | None = None
    answer_bounds: tuple[int, ...] = ()  # [answers + 1], if all the answers follow one prompt

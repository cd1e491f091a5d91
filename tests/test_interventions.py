"""ReFT's locations, through the collator."""

import pytest

import paddle_flashmask_npu as fm

FIRST = {"input_ids": [3, 4, 5], "intervention_locations": [[0, 2], [1, 1]]}


def test_locations_become_columns_of_the_row():
    padded = {"input_ids": [0, 6, 7], "attention_mask": [0, 1, 1], "intervention_locations": [[0, 2], [1, 0]]}
    assert fm.FlashMaskCollator()([FIRST, padded])["intervention_locations"].tolist() == [[[0, 2, 4], [1, 1, 3]]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "every sample needs intervention_locations"),
        ({"intervention_locations": [[2], [0]]}, r"values in 0\.\.1"),
        ({"intervention_locations": [[0]]}, "must have 2 rows"),
        ({"intervention_locations": [[0], [1]], "attention_mask": [0, 1]}, "as many real tokens"),
    ],
)
def test_bad_locations_name_their_sample(fields, message):
    with pytest.raises(ValueError, match=f"Sample 1 .*{message}"):
        fm.FlashMaskCollator()([FIRST, {"input_ids": [6, 7]} | fields])


def test_a_sample_with_locations_is_not_split():
    with pytest.raises(ValueError, match="can't be split"):
        list(fm.pack_stream([FIRST], 2, too_long="split"))

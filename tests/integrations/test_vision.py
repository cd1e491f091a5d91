"""PaddleOCR-VL, whose vision tower has a two-way mask of its own."""

import numpy as np
import paddle
import pytest

from .test_models import backward, masks_used  # noqa: F401
from .trainers import (
    IMAGE_TOKEN,
    INDICES,
    assert_close,
    documents,
    enabled_model,
    logits,
    only_paddleformers,
    packed,
    tensors,
    tiny_model,
)

pytestmark = only_paddleformers


def pictured_samples(start=2):
    samples, rng = documents([9, 12]), np.random.default_rng(0)
    for sample, (height, width) in zip(samples, [(4, 2), (4, 6)], strict=True):
        count = height * width // 4
        sample["input_ids"][start : start + count] = [IMAGE_TOKEN] * count
        sample["pixel_values"] = rng.normal(size=(height * width, 3, 2, 2)).astype("float32")
        sample["image_grid_thw"] = np.array([[1, height, width]])
    return samples


def alone(sample):
    return tensors(sample | {"input_ids": [sample["input_ids"]]})


def test_packed_pictures_get_their_own_logits_and_gradients(masks_used):  # noqa: F811
    model, stock, samples = enabled_model("ocr"), tiny_model("ocr"), pictured_samples()
    expected = paddle.concat([logits(stock, alone(sample)) for sample in samples], axis=1)
    for sample in samples:
        positions, _ = model.get_rope_index(alone(sample)["input_ids"], alone(sample)["image_grid_thw"])
        sample["position_ids"] = positions[:, 0].numpy()
    actual = logits(model, packed(samples))
    assert_close(actual, expected)
    assert [mask.visible_pairs for mask in masks_used] == [8**2 + 24**2] * 2 + [45 + 78] * 2
    assert len({id(mask) for mask in masks_used}) == 2
    assert_close(backward(model, actual), backward(stock, expected))


def test_packed_pictures_need_their_positions():
    with pytest.raises(ValueError, match="get_rope_index"):
        logits(enabled_model("ocr"), packed(pictured_samples()))
    batch = packed(pictured_samples())
    del batch[INDICES], batch["position_ids"]
    with pytest.raises(ValueError, match="get_rope_index"):
        logits(enabled_model("ocr"), batch | tensors({"attention_mask": [[1] * 9 + [2] * 12]}))


@pytest.mark.parametrize("start", [0, 2])
def test_only_a_new_document_counts_as_a_restart(start):
    model, samples = enabled_model("ocr"), pictured_samples(start)
    for sample in samples:
        batch = alone(sample)
        assert_close(logits(model, batch), logits(tiny_model("ocr"), batch))
        sample["position_ids"] = model.get_rope_index(batch["input_ids"], batch["image_grid_thw"])[0][:, 0].numpy()
    batch = packed(samples)
    del batch[INDICES]
    with pytest.raises(ValueError, match="position_ids start again"):
        logits(model, batch)

"""Tries our attention on a shrunken copy of a decoder, before the real one is given it.

The copy first runs a few samples one at a time, with its library's eager attention. Then it is enabled, and must give
the same results for those samples alone, padded and packed.
"""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn

from .._batching.documents import POSITION_AXES
from .._core.cache import LruCache
from .._core.paddle_compat import without_fleet
from ..masks import families
from .batches import INDICES
from .multimodal import needs_three_axes
from .patches import replaced
from .shrinking import VOCABULARY, randomize, shrunken_config
from .structure import described

_LENGTHS = (7, 6)  # Both are longer than a shrunken window.
_TOLERANCE = 1e-3  # Of the largest result. Rounding gives about 1e-6, and a leak about 0.1.
_verdicts = LruCache(64)

Floats = NDArray[np.float32]
Change = Callable[[nn.Layer], None]


def probe(decoder_class: type | None, config: Any, *, repair: Change, enable: Change) -> str | None:
    """Return why a decoder of this class and config must keep its own attention, or None if it need not.

    Where no copy can be built and run, this warns once and returns None.

    Args:
        decoder_class: A class such as ``LlamaModel``, or None if the model has none, as a pipeline may not.
        config: The real model's config. It is left as it is.
        repair: Mends the stock model's own faults in a copy.
        enable: Routes a copy's attention to ours.
    """

    def verdict() -> str | None:
        with _isolated():
            try:
                if decoder_class is None:
                    raise TypeError("it has no decoder class")
                decoder = decoder_class(shrunken_config(config))
                _prepare(decoder)
                repair(decoder)
                expected = [_run_alone(decoder, sample) for sample in _samples()]
            except Exception as error:  # The library's own code failed, and it may raise anything.
                warnings.warn(
                    f"No small copy of this {type(config).__name__}'s model could be tried out ({error!r}). It is "
                    "checked only for whether each attention layer uses its mask.",
                    stacklevel=2,
                )
                return None
            try:
                enable(decoder)
                return _compare(decoder, expected)
            except Exception as error:
                return f"its {type(decoder).__name__} fails with FlashMask attention ({error!r})"

    plain_settings = {name: value for name, value in vars(config).items() if isinstance(value, (int, float, str, list))}
    return _verdicts.get((decoder_class, repr(plain_settings)), verdict)


@contextmanager
def _isolated() -> Iterator[None]:
    """Run on the CPU in float32 and on one rank, and leave the random generators and Paddle's names as they were."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        undo.callback(paddle.set_device, paddle.get_device())
        paddle.set_default_dtype("float32")
        paddle.set_device("cpu")
        undo.callback(paddle.set_rng_state, paddle.get_rng_state())  # Paddle 3.2 fails if it is given a device's name.
        undo.enter_context(paddle.utils.unique_name.guard())  # A checkpoint knows the optimizer's state by name.
        undo.enter_context(paddle.amp.auto_cast(enable=False))
        undo.enter_context(paddle.no_grad())
        undo.enter_context(without_fleet())
        # The trainers choose their code for an NPU by what is installed, and not by the device in use.
        undo.enter_context(replaced(paddle.device, "get_all_custom_device_type", list))
        yield


def _prepare(decoder: nn.Layer) -> None:
    """Give a new copy its weights, and turn off what is random or depends on the whole batch by design."""
    randomize(decoder)
    decoder.eval()
    for layer in decoder.sublayers():
        if hasattr(layer, "drop_tokens"):  # An expert's capacity is a share of the batch.
            layer.drop_tokens = False


def _samples(seed: int = 0) -> list[list[int]]:
    rng = np.random.default_rng(seed)
    return [rng.integers(3, VOCABULARY, length).tolist() for length in _LENGTHS]


def _run(decoder: nn.Layer, **arrays: Any) -> Floats:
    """Return the decoder's last hidden states, ``[batch, length, hidden]``."""
    tensors = {name: paddle.to_tensor(np.asarray(array)) for name, array in arrays.items()}
    if needs_three_axes(decoder):
        tensors["position_ids"] = tensors["position_ids"].unsqueeze(0).tile([POSITION_AXES, 1, 1])
    output = decoder.forward(**tensors)  # Calling the layer itself would have install() enable it.
    return (output if isinstance(output, Tensor) else output[0]).numpy()


def _run_alone(decoder: nn.Layer, sample: list[int]) -> Floats:
    # Some stock models are causal only if they get an attention_mask.
    length = len(sample)
    return _run(decoder, input_ids=[sample], attention_mask=[[1] * length], position_ids=[range(length)])[0]


def _run_packed(decoder: nn.Layer, samples: list[list[int]]) -> Floats:
    positions = np.concatenate([np.arange(length) for length in _LENGTHS])
    indices = families.causal_document(_LENGTHS).startend_row_indices
    return _run(decoder, input_ids=[samples[0] + samples[1]], position_ids=[positions], **{INDICES: indices})[0]


def _differ(actual: Floats, expected: Floats) -> bool:
    return not np.abs(actual - expected).max() <= _TOLERANCE * np.abs(expected).max()


def _compare(decoder: nn.Layer, expected: list[Floats]) -> str | None:
    """Return how an enabled copy's results differ from the ``expected`` ones of `_samples`, or None."""
    first, second = _samples()
    name = type(decoder).__name__
    if _differ(_run_alone(decoder, first), expected[0]):
        return f"its {name} does something in its own attention that FlashMask attention would leave out"
    if _differ(_run_packed(decoder, [first, second]), np.concatenate(expected)):
        leak = _first_leaking_layer(decoder)
        if leak is None:
            return f"its {name} gives a document other results later in a row than at the start"
        return f"its {described(decoder, leak)} would mix the documents"
    padded = _run(
        decoder,
        input_ids=[[*second, 0], [0, *second]],
        attention_mask=[[1] * len(second) + [0], [0] + [1] * len(second)],
        position_ids=[[*range(len(second)), 0], [0, *range(len(second))]],
    )
    if _differ(padded[0, :-1], expected[1]) or _differ(padded[1, 1:], expected[1]):
        return f"its {name} lets padding change its results"
    return None


def _first_leaking_layer(decoder: nn.Layer) -> nn.Layer | None:
    """Return the first layer whose output for the second packed document changes with the first document's tokens."""
    outputs: list[tuple[nn.Layer, Floats]] = []

    def record(layer: nn.Layer, inputs: Any, output: Any) -> None:
        states = output[0] if isinstance(output, tuple) else output
        if isinstance(states, Tensor) and list(states.shape[:2]) == [1, sum(_LENGTHS)]:
            outputs.append((layer, states.numpy()[0, _LENGTHS[0] :]))

    for layer in decoder.sublayers():
        layer.register_forward_post_hook(record)
    first, second = _samples()
    _run_packed(decoder, [first, second])
    before = outputs.copy()
    outputs.clear()
    _run_packed(decoder, [_samples(seed=1)[0], second])
    return next((layer for (layer, old), (_, new) in zip(before, outputs, strict=False) if _differ(new, old)), None)

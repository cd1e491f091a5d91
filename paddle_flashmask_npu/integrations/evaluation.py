"""Makes a Trainer's evaluation count the samples in a packed row, as it counts the rows of a padded batch.

Both Trainers weigh each batch's loss by the batch's first axis, and give ``compute_metrics`` one row of predictions
for each entry of that axis. A packed batch has one row, however many samples it holds. The model still runs on the
packed row: only its results are laid out again.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor
from paddle.distributed import fleet

from .._batching.documents import IGNORED_LABEL
from .._core.arrays import Ints
from .._core.checks import integer_array
from .._core.rows import RowIndex
from .._core.slices import pad
from ..packing import PackedBatchSampler
from .batches import INDICES, batch_mask, last_rows
from .callback import sharded_evaluation
from .decoders import context_parallel_size
from .patches import HookedCall, replaced

_SAMPLE_LENGTHS = "flashmask_sample_lengths"


def evaluate_by_sample(trainer: Any, call: HookedCall) -> Any:
    """Run one call of ``trainer.evaluation_loop``, and return the output that padded batches would give."""
    loader = call.arguments.get("dataloader")
    # The trainers' distributed loaders collate in an inner loader, on the ranks that read data.
    collating_loader = getattr(loader, "_dataloader", loader)
    sampler = getattr(loader, "batch_sampler", None)
    step = _UnpackingStep(trainer.prediction_step)
    loss_only = call.arguments.get("prediction_loss_only")
    if loss_only is None:
        loss_only = trainer.args.prediction_loss_only
    copies = context_parallel_size()
    with ExitStack() as changes:
        changes.enter_context(sharded_evaluation(trainer, needs_logits=not loss_only))
        changes.enter_context(replaced(trainer, "prediction_step", step))
        if collate := getattr(collating_loader, "collate_fn", None):
            changes.enter_context(replaced(collating_loader, "collate_fn", partial(_collate_with_lengths, collate)))
        if copies > 1 or isinstance(sampler, PackedBatchSampler):  # That sampler's batches differ in size among ranks.
            changes.enter_context(replaced(trainer, "_nested_gather", partial(_gather_uneven, trainer._nested_gather)))
        if copies > 1 and trainer.compute_metrics is not None:
            compute_metrics = partial(_metrics_without_copies, trainer.compute_metrics, copies)
            changes.enter_context(replaced(trainer, "compute_metrics", compute_metrics))
        if isinstance(sampler, PackedBatchSampler):
            # Under max_evaluate_steps, the Trainer keeps only batch_size results from each step.
            changes.enter_context(replaced(sampler, "batch_size", max(map(len, sampler), default=1)))
        output = call.run()
    output = output._replace(
        predictions=_without_copies(output.predictions, copies), label_ids=_without_copies(output.label_ids, copies)
    )
    if isinstance(sampler, PackedBatchSampler) and call.arguments.get("max_eval_iters", -1) > 0:
        return output._replace(num_samples=step.samples * trainer.args.dataset_world_size)
    return output


def _without_copies(results: Any, copies: int) -> Any:
    """Return each array with one row for each sample, where `_gather_uneven` gave it ``copies``."""
    return paddle.utils.map_structure(lambda rows: rows[::copies] if np.ndim(rows) else rows, results)


def _metrics_without_copies(compute_metrics: Callable[[Any], Any], copies: int, prediction: Any) -> Any:
    return compute_metrics(type(prediction)(*_without_copies(list(prediction), copies)))


def _collate_with_lengths(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Collate the samples, and add each one's number of tokens if they were packed into one row."""
    batch = collate(samples)
    if not isinstance(batch, Mapping) or INDICES not in batch or len(batch.get("input_ids", ())) != 1:
        return batch
    real = _real_tokens(batch)
    # The indices can't tell where a sample ends, as one sample may hold several documents.
    counts = [_count_tokens(collate, sample) for sample in samples] if len(samples) > 1 else [real.sum()]
    lengths = np.array(counts, np.int64)
    if lengths.sum() != real.sum() or not real[: lengths.sum()].all():
        return batch  # This collator does more than join its samples, so there is no padded batch to match.
    # The Trainer takes the first field's length for the batch size.
    return {_SAMPLE_LENGTHS: lengths, **batch}


def _count_tokens(collate: Callable[[Any], Any], sample: Any) -> int:
    """Return how many tokens the collator makes of this one sample, without padding."""
    try:
        alone = collate([sample])
    except ValueError:  # The sample passed among the others, so it only lacks a real token.
        return 0
    return int(_real_tokens(alone).sum())


def _real_tokens(batch: Mapping[str, Any]) -> np.ndarray:
    """Return ``[length]`` booleans that are False for the padding in a batch of one row."""
    length = np.shape(batch["input_ids"])[1]
    mask = batch_mask(batch.get(INDICES), None, 1, length, length)
    return last_rows(mask)[0] > 0


class _UnpackingStep:
    """Wraps ``Trainer.prediction_step``, to give its logits and labels one row for each sample.

    Attributes:
        samples: How many packed samples it has seen.
    """

    def __init__(self, prediction_step: Callable[..., Any]) -> None:
        self._prediction_step = prediction_step
        self.samples = 0

    def __call__(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, dict) or _SAMPLE_LENGTHS not in inputs:
            return self._prediction_step(model, inputs, *args, **kwargs)
        lengths = integer_array("sample lengths", inputs.pop(_SAMPLE_LENGTHS))
        self.samples += len(lengths)
        row_length = inputs["input_ids"].shape[1]
        with ExitStack() as changes:
            # PaddleNLP's pipeline cuts an evaluation batch into micro-batches by its rows, and this one has one row.
            if hasattr(model, "accumulate_steps") and "step" not in kwargs:
                changes.enter_context(replaced(model, "accumulate_steps", 1))
                changes.enter_context(replaced(model, "micro_batch_size", 1))
            loss, logits, labels = self._prediction_step(model, inputs, *args, **kwargs)

        def unpack(result: Any) -> Any:
            per_token = isinstance(result, Tensor) and list(result.shape[:2]) == [1, row_length]
            return _one_row_per_sample(result, lengths) if per_token else result

        return loss, paddle.utils.map_structure(unpack, logits), paddle.utils.map_structure(unpack, labels)


def _one_row_per_sample(packed: Tensor, lengths: Ints) -> Tensor:
    """Turn ``[1, tokens, ...]`` into ``[samples, longest, ...]``, padded with -100 as the Trainer pads its results.

    With lengths 3 and 2, the row ``a b c d e`` becomes ``a b c`` and ``d e -100``.
    """
    token_shape = packed.shape[2:]
    tokens = pad(packed.squeeze(0), 0, packed.shape[1] + 1, value=IGNORED_LABEL)  # One more token, to fill with.
    offsets = np.arange(lengths.max())
    starts = lengths.cumsum() - lengths
    sources = np.where(offsets < lengths[:, None], starts[:, None] + offsets, len(tokens) - 1)
    return RowIndex(sources.ravel(), len(tokens)).take_copy(tokens).reshape([*sources.shape, *token_shape])


def _gather_uneven(gather: Callable[[Any], Any], tensors: Any) -> Any:
    """Join the ranks' tensors along their first axis, with a ``gather`` that needs that axis equal on all ranks.

    The Trainer expects each sample once from every context-parallel rank, and cuts off the end of the results. So the
    copies of a sample are put side by side.
    """
    copies = context_parallel_size()
    is_first_copy = copies == 1 or fleet.get_hybrid_communicate_group().get_sep_parallel_rank() == 0

    def gather_one(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor) or not tensor.ndim:
            return gather(tensor)
        counts = gather(paddle.to_tensor([len(tensor) if is_first_copy else 0])).numpy()
        most = int(counts.max())
        joined = gather(pad(tensor, 0, most))
        real_rows = np.flatnonzero(np.arange(most) < counts[:, None]).repeat(copies)
        return RowIndex(real_rows, len(joined)).take_copy(joined)

    return paddle.utils.map_structure(gather_one, tensors)

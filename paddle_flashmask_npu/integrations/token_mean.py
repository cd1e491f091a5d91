"""Makes the loss of a Trainer's optimizer step the mean over all of the step's labels.

A Trainer takes each micro-batch's mean loss, and then averages the micro-batches and the data-parallel ranks as equals.
Here each loss is first weighted by its labels. With two micro-batches of 2 and 24 labels, the mean count is 13, and the
weights are 2 / 13 and 24 / 13. As the weights go on the loss itself, logging, loss scaling and clipping need no change.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._core.checks import host_array
from .._core.paddle_compat import fleet_topology, pipeline_losses
from .library import Library
from .losses import ignored_label
from .patches import layers, replaced

_TINY_LOSS = 1e-30


class _MicroBatch(NamedTuple):
    inputs: Any
    index_in_step: int
    labels: int | None
    """How many labels it has, or None on a pipeline stage that gets none."""


class TokenMeanStep:
    """Stands in for ``Trainer.training_step``. It holds a step's micro-batches back, and runs them with the last one.

    Only then is the number of the step's labels known. Batches that are left over at an epoch's end join the next
    step, as their gradients do in the stock Trainers.

    Attributes:
        is_mid_step: Whether it is waiting for more of a step's micro-batches.
    """

    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._training_step = trainer.training_step
        self._takes_index = "step_control" in inspect.signature(trainer.training_step).parameters
        self._pipeline_losses = next(filter(None, map(pipeline_losses, layers(trainer.model))), [])
        candidates = [trainer.criterion, *layers(trainer.model), *self._pipeline_losses]
        self._dropping_criteria = list(filter(_drops_zero_losses, candidates))
        criteria = [*filter(library.is_token_mean_loss, candidates), *self._dropping_criteria]
        self._ignored_label = ignored_label(next(iter(criteria), None))
        self._waiting: list[_MicroBatch] = []
        self.is_mid_step = False
        if getattr(trainer.args, "use_dualpipev", False):
            raise ValueError("token_mean=True needs a pipeline that runs its batches in order; turn off use_dualpipev")

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Take the place of the Trainer's method for the length of a ``with`` block."""
        with replaced(self._trainer, "training_step", self):
            yield

    def __call__(self, model: nn.Layer, inputs: Any, step_control: int = 0) -> Tensor:
        """Take one micro-batch. Return 0, or after a step's last micro-batch the loss of them all."""
        self._waiting.append(_MicroBatch(inputs=inputs, index_in_step=step_control, labels=self._count_labels(inputs)))
        args = self._trainer.args
        self.is_mid_step = (step_control + 1) % args.gradient_accumulation_steps > 0
        if self.is_mid_step:
            return paddle.zeros([])
        # A pipeline runs only whole sets of batches, so its odd ones go on waiting.
        odd_batches = len(self._waiting) % args.gradient_accumulation_steps if self._pipeline_losses else 0
        batches = self._waiting[: len(self._waiting) - odd_batches]
        del self._waiting[: len(batches)]
        weights = self._weights(batches)

        with ExitStack() as changes:
            for criterion in self._dropping_criteria:
                hook = partial(_keep_zero_losses, ignored_label(criterion))
                changes.callback(criterion.loss_func.register_forward_post_hook(hook).remove)
            if self._pipeline_losses:
                return self._run_pipeline(model, batches, weights)
            skips_early_reductions = hasattr(model, "no_sync") and args._no_sync_in_gradient_accumulation
            loss = paddle.zeros([])
            for batch, weight in zip(batches, weights, strict=True):
                with model.no_sync() if skips_early_reductions and batch is not batches[-1] else nullcontext():
                    loss = loss + self._run_weighted(model, batch, weight)
            return loss

    def _weights(self, batches: list[_MicroBatch]) -> list[float]:
        """Return each batch's labels, divided by the step's labels per rank and per accumulation step."""
        counts = [batch.labels or 0 for batch in batches]
        # Ranks that share a batch all count it, which leaves the mean over the ranks as it is.
        own = paddle.to_tensor([[sum(counts), batches[0].labels is not None]], "float32")
        labels, counting_ranks = self._trainer._nested_gather(own).numpy().sum(axis=0).tolist()
        batches_in_step = counting_ranks * self._trainer.args.gradient_accumulation_steps
        return [count * batches_in_step / max(labels, 1) for count in counts]

    def _count_labels(self, inputs: Any) -> int | None:
        """Return how many of a batch's labels count, or raise a ValueError if its loss may be another mean."""
        if not isinstance(inputs, Mapping) or inputs.get("labels") is None:
            if self._pipeline_losses and not _is_last_stage():
                return None
            received = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"token_mean=True counts each batch's labels, but a batch has only {received}; "
                "leave it False for a loss that is no mean over labels, such as DPO's"
            )
        counted = host_array("labels", inputs["labels"]) != self._ignored_label
        loss_mask = inputs.get("loss_mask")
        if loss_mask is not None and (host_array("loss_mask", loss_mask).ravel() != counted.ravel()).any():
            raise ValueError(
                "token_mean=True counts each batch's labels, but a batch's loss_mask marks other tokens, and only "
                "some models read it; put -100 in labels wherever a token has no loss"
            )
        return int(counted.sum())

    def _run(self, model: nn.Layer, batch: _MicroBatch) -> Tensor:
        options = {"step_control": batch.index_in_step} if self._takes_index else {}
        return self._training_step(model, batch.inputs, **options)

    def _run_pipeline(self, model: nn.Layer, batches: list[_MicroBatch], weights: list[float]) -> Tensor:
        """Run the Trainer's own step on the batches. The last stage calls each loss function once a batch, in order."""
        functions = list(self._pipeline_losses)
        self._pipeline_losses[:] = [partial(_with_next_weight, function, iter(weights)) for function in functions]
        try:
            return sum((self._run(model, batch) for batch in batches), paddle.zeros([]))
        finally:
            self._pipeline_losses[:] = functions

    def _run_weighted(self, model: nn.Layer, batch: _MicroBatch, weight: float) -> Tensor:
        """Run the Trainer's own step on one micro-batch, with its loss multiplied by ``weight``."""
        compute_loss = self._trainer.compute_loss
        losses_weighted = 0

        def weighted_loss(*args: Any, **kwargs: Any) -> Any:
            nonlocal losses_weighted
            losses_weighted += 1
            output = compute_loss(*args, **kwargs)
            return (output[0] * weight, *output[1:]) if isinstance(output, tuple) else output * weight

        with replaced(self._trainer, "compute_loss", weighted_loss):
            loss = self._run(model, batch)
        if not losses_weighted:
            raise ValueError(
                f"token_mean=True weighs the result of compute_loss, which {type(self._trainer).__name__}'s "
                "training_step did not call; compute the loss there, or leave token_mean False"
            )
        return loss


def _is_last_stage() -> bool:
    groups = fleet_topology()
    return groups is None or groups.is_last_stage()


def _with_next_weight(loss_function: Callable[..., Tensor], weights: Iterator[float], *args: Any) -> Tensor:
    return loss_function(*args) * next(weights)


def _drops_zero_losses(layer: object) -> bool:
    """Return whether this is a cross-entropy of PaddleNLP's kind, which PaddleFormers 0.4.1's Llama has too."""
    return type(layer).__name__.endswith("PretrainingCriterion") and hasattr(layer, "loss_func")


def _keep_zero_losses(ignored: int, layer: nn.Layer, inputs: tuple[Tensor, Tensor], token_losses: Tensor) -> Tensor:
    """Lift each label's loss above 0, as PaddleNLP's mean leaves out the labels whose loss has rounded to 0."""
    has_label = (inputs[1] != ignored).reshape(token_losses.shape)
    return token_losses + has_label.astype(token_losses.dtype) * _TINY_LOSS

"""Makes the loss of a Trainer's optimizer step the mean over all of the step's labels.

A Trainer takes each micro-batch's mean loss, and then averages the micro-batches and the data-parallel ranks as equals.
Here each loss is first weighted by its labels. With two micro-batches of 2 and 24 labels, the mean count is 13, and the
weights are 2 / 13 and 24 / 13. As the weights go on the loss itself, logging, loss scaling and clipping need no change.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn

from .._core.checks import host_array
from .library import Library
from .losses import ignored_label
from .patches import layers, replaced

_TINY_LOSS = 1e-30


class _MicroBatch(NamedTuple):
    inputs: Any
    index_in_step: int
    labels: int
    """How many labels it has."""


class TokenMeanStep:
    """Stands in for ``Trainer.training_step``. It holds a step's micro-batches back, and runs them with the last one.

    Only then is the number of the step's labels known. Batches that are left over at an epoch's end join the next
    step, as their gradients do in the stock Trainers.

    Attributes:
        waiting: The micro-batches that have not run yet.
    """

    def __init__(self, trainer: Any, library: Library) -> None:
        self._trainer = trainer
        self._library = library
        self._training_step = trainer.training_step
        self._takes_index = "step_control" in inspect.signature(trainer.training_step).parameters
        self._criteria = list(filter(library.is_token_mean_loss, [trainer.criterion, *layers(trainer.model)]))
        self.waiting: list[_MicroBatch] = []

    @contextmanager
    def hooked(self) -> Iterator[None]:
        """Take the place of the Trainer's method for the length of a ``with`` block."""
        with replaced(self._trainer, "training_step", self):
            yield

    def __call__(self, model: nn.Layer, inputs: Any, step_control: int = 0) -> Tensor:
        """Take one micro-batch. Return 0, or after a step's last micro-batch the loss of them all."""
        self.waiting.append(_MicroBatch(inputs=inputs, index_in_step=step_control, labels=self._count_labels(inputs)))
        args = self._trainer.args
        if (step_control + 1) % args.gradient_accumulation_steps:
            return paddle.zeros([])
        batches = self.waiting
        self.waiting = []

        # Ranks that share a batch all count it, which leaves the mean over the ranks as it is.
        own_labels = paddle.to_tensor([sum(batch.labels for batch in batches)], "float32")
        labels_per_rank = float(self._trainer._nested_gather(own_labels).mean())
        mean_labels = labels_per_rank / args.gradient_accumulation_steps

        skips_early_reductions = hasattr(model, "no_sync") and args._no_sync_in_gradient_accumulation
        loss = paddle.zeros([])
        for batch in batches:
            with model.no_sync() if skips_early_reductions and batch is not batches[-1] else nullcontext():
                loss = loss + self._run(model, batch, batch.labels / mean_labels if batch.labels else 0.0)
        return loss

    def _count_labels(self, inputs: Any) -> int:
        """Return how many of a batch's labels count, or raise a ValueError if its loss may be another mean."""
        if not isinstance(inputs, Mapping) or inputs.get("labels") is None:
            received = list(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"token_mean=True counts each batch's labels, but a batch has only {received}; "
                "leave it False for a loss that is no mean over labels, such as DPO's"
            )
        counted = host_array("labels", inputs["labels"]) != ignored_label(next(iter(self._criteria), None))
        loss_mask = inputs.get("loss_mask")
        if loss_mask is not None and (host_array("loss_mask", loss_mask).ravel() != counted.ravel()).any():
            raise ValueError(
                "token_mean=True counts each batch's labels, but a batch's loss_mask marks other tokens, and only "
                "some models read it; put -100 in labels wherever a token has no loss"
            )
        return int(counted.sum())

    def _run(self, model: nn.Layer, batch: _MicroBatch, weight: float) -> Tensor:
        """Run the Trainer's own step on one micro-batch, with its loss multiplied by ``weight``."""
        compute_loss = self._trainer.compute_loss
        losses_weighted = 0

        def weighted_loss(*args: Any, **kwargs: Any) -> Any:
            nonlocal losses_weighted
            losses_weighted += 1
            output = compute_loss(*args, **kwargs)
            return (output[0] * weight, *output[1:]) if isinstance(output, tuple) else output * weight

        with ExitStack() as changes:
            changes.enter_context(replaced(self._trainer, "compute_loss", weighted_loss))
            for criterion in self._criteria if self._library.drops_zero_losses else ():
                hook = partial(_keep_zero_losses, ignored_label(criterion))
                changes.callback(criterion.loss_func.register_forward_post_hook(hook).remove)
            options = {"step_control": batch.index_in_step} if self._takes_index else {}
            loss = self._training_step(model, batch.inputs, **options)
        if not losses_weighted:
            raise ValueError(
                f"token_mean=True weighs the result of compute_loss, which {type(self._trainer).__name__}'s "
                "training_step did not call; compute the loss there, or leave token_mean False"
            )
        return loss


def _keep_zero_losses(ignored: int, layer: nn.Layer, inputs: tuple[Tensor, Tensor], token_losses: Tensor) -> Tensor:
    """Lift each label's loss above 0, as PaddleNLP's mean leaves out the labels whose loss has rounded to 0."""
    has_label = (inputs[1] != ignored).reshape(token_losses.shape)
    return token_losses + has_label.astype(token_losses.dtype) * _TINY_LOSS

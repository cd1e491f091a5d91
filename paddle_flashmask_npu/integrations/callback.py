"""The part of ``FlashMaskCallback`` that is the same for both trainers."""

import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import paddle
from paddle import Tensor, nn
from paddle.distributed import fleet

from .._core.checks import check_bool, check_choice, check_int
from ..collator import FlashMaskCollator
from ..masks import FlashMask
from ..packing import PackedBatchSampler
from ..parallel import ContextParallel
from .batches import INDICES, batch_mask, document_lengths
from .decoders import DecoderHook, context_parallel_size
from .library import Library
from .patches import HookedCall, hooks_of, replaced
from .pipelines import StageHook
from .sharding import ShardedModel, Sharding
from .token_mean import TokenMeanStep


@dataclass
class _Totals:
    """Sums over the batches trained on since the last log. A pair is one query with one key."""

    seconds: float = 0.0
    real_tokens: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    visible_pairs: float = 0.0
    pairs: int = 0

    def add(self, mask: FlashMask, batch: int) -> None:
        """Count one batch of ``batch`` rows."""
        lengths = document_lengths(mask)
        copies = batch // mask.shape[0]  # One row of a mask may serve every row of the batch.
        padded_to_longest = len(lengths) * copies * int(lengths.max(initial=0))
        self.real_tokens += int(lengths.sum()) * copies
        self.tokens += batch * mask.num_keys
        self.padded_tokens += max(padded_to_longest, batch * mask.num_keys)
        self.visible_pairs += mask.visible_pairs * copies / mask.shape[1]
        self.pairs += batch * mask.num_keys**2

    def figures(self) -> dict[str, float]:
        """Return the entries that the callback adds to the Trainer's log."""
        return {
            "real_tokens_per_second": round(self.real_tokens / self.seconds, 1),
            "padding_avoided": round(1 - self.tokens / self.padded_tokens, 4),
            "mask_sparsity": round(1 - self.visible_pairs / self.pairs, 4),
        }


class _LoadedBatch(NamedTuple):
    mask: FlashMask | None
    """None if the batch has no ``input_ids`` to count."""
    rows: int


def _read_batch(inputs: Any) -> _LoadedBatch:
    if not isinstance(inputs, Mapping) or getattr(inputs.get("input_ids"), "ndim", None) != 2:
        return _LoadedBatch(mask=None, rows=0)
    rows, length = inputs["input_ids"].shape
    mask = batch_mask(inputs.get(INDICES), inputs.get("attention_mask"), rows, length, length)
    return _LoadedBatch(mask=mask, rows=rows)


class Callback:
    """Runs context parallelism, reorders a `PackedBatchSampler` for each epoch, and logs what packing gains."""

    _library: Library

    def __init__(
        self,
        *,
        algorithm: str = "adaptive",
        ulysses_degree: int = 1,
        kv_cache: str | None = None,
        cache_interval: int | None = None,
        token_mean: bool = False,
    ) -> None:
        check_choice("kv_cache", kv_cache, (None, "half", "full"))
        self._algorithm = algorithm
        self._ulysses_degree = check_int("ulysses_degree", ulysses_degree, minimum=1)
        self._kv_cache = kv_cache or (None if cache_interval is None else "full")
        self._cache_interval = 0 if cache_interval is None else check_int("cache_interval", cache_interval)
        self._totals = _Totals()
        self._clock = time.perf_counter()
        self._epoch = 0
        self._batch: _LoadedBatch | None = None
        self._token_mean = check_bool("token_mean", token_mean)
        self._token_mean_step: TokenMeanStep | None = None
        self._sharded: ShardedModel | None = None
        self._undo_sharing: ExitStack | None = None

    def __getattr__(self, name: str) -> Any:
        # In place of a TrainerCallback base class, so that this module imports without either trainer.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _check_arguments(self, args: Any) -> None:
        """Raise a ValueError for training arguments that only this library has, and that we can't serve."""

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: Any, train_dataloader: Any, **_: Any
    ) -> None:
        """Check the run's settings, start context parallelism, and find the epoch that a resumed run is in."""
        for name in ("to_static", "enable_auto_parallel"):
            if getattr(args, name):
                raise ValueError(f"{name} is not supported, as each batch's mask is made on the host; set it to False")
        self._check_arguments(args)
        if not any(hooks_of(model, DecoderHook)):
            raise ValueError(f"{type(model).__name__} would ignore a packed batch's mask; call enable(model) first")
        if self._token_mean and self._token_mean_step is None:
            raise ValueError("token_mean=True works through Trainer.train, so a subclass must call super().train()")
        _warn_of_removed_columns(train_dataloader, args)
        self._stop_sharing()  # A run that failed never reached its end.
        if context_parallel_size() > 1:
            self._start_sharing(args, model)
        if isinstance(sampler := getattr(train_dataloader, "batch_sampler", None), PackedBatchSampler):
            _check_sampler(sampler, args)
            steps_per_epoch = max(len(sampler) // args.gradient_accumulation_steps, 1)
            self._epoch = state.global_step // steps_per_epoch
        self._totals = _Totals()

    def _start_sharing(self, args: Any, model: nn.Layer) -> None:
        """Make each language model inside ``model`` train on this rank's share of every row."""
        stages = [option.value for option in args.sharding if option.value in ("stage2", "stage3")]
        if stages:
            raise ValueError(
                f"sharding={stages[0]!r} never adds up the context-parallel ranks' gradients; use 'stage1'"
            )
        args.split_inputs_sequence_dim = False  # The Trainer's own split knows nothing of masks.
        self._undo_sharing = ExitStack()
        self._undo_sharing.enter_context(self._sharing(model))
        for parameter in model.parameters():
            if not parameter.stop_gradient:
                # Paddle's fused all-reduce scrambles a strided gradient, which a weight used through .t() gets.
                self._undo_sharing.callback(parameter.register_hook(_contiguous).remove)

    @contextmanager
    def _sharing(self, model: nn.Layer) -> Iterator[ShardedModel]:
        """Put the hooks of context parallelism on the model for a ``with`` block, unless they are on it already."""
        if self._sharded is not None:
            yield self._sharded
            return
        if any(hooks_of(model, StageHook)):
            raise ValueError("context parallelism can't be combined with pipeline parallelism; use one of the two")
        group = fleet.get_hybrid_communicate_group().get_sep_parallel_group()
        cp = ContextParallel(group, self._algorithm, ulysses_degree=self._ulysses_degree)
        sharding = Sharding(cp=cp, kv_cache=self._kv_cache, cache_interval=self._cache_interval)
        sharded = ShardedModel(model, self._library, sharding)
        with sharded.hooked(), replaced(self, "_sharded", sharded):
            yield sharded

    def _stop_sharing(self, *args: Any, **kwargs: Any) -> None:
        """Undo `_start_sharing`, so that the model runs whole rows again."""
        if self._undo_sharing is not None:
            self._undo_sharing.close()
            self._undo_sharing = None

    def on_step_begin(self, args: Any, state: Any, control: Any, *, model: nn.Layer, **_: Any) -> None:
        """Give every expert a gradient. A rank's tokens may miss an expert, and all ranks must add up the same."""
        if self._sharded is None:
            return
        for name, parameter in model.named_parameters():
            if ".experts." in name and not parameter.stop_gradient and _gradient_of(parameter) is None:
                parameter.backward(paddle.zeros_like(parameter))

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, *, model: nn.Layer, **_: Any) -> None:
        """Turn the sum of the context-parallel ranks' gradients, which the Trainer takes, into their mean."""
        if self._token_mean_step is not None and self._token_mean_step.is_mid_step:
            raise RuntimeError("token_mean=True needs optimizer steps of gradient_accumulation_steps batches each")
        if self._sharded is None:
            return
        with paddle.no_grad():
            for parameter in model.parameters():
                if (gradient := _gradient_of(parameter)) is not None:
                    gradient.scale_(1 / self._sharded.sharding.cp.world_size)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        """Give a `PackedBatchSampler` its epoch. PaddleFormers does that only for its own samplers."""
        if isinstance(sampler := getattr(train_dataloader, "batch_sampler", None), PackedBatchSampler):
            sampler.set_epoch(self._epoch)
            self._epoch += 1
        self._restart_clock()

    def on_load_data_end(self, args: Any, state: Any, control: Any, *, inputs: Any, **_: Any) -> None:
        """Keep the batch's mask, to count it once it has been trained on.

        The decoder is about to wait for the device anyway. A read after the step would hold up the next batch.
        """
        if self._batch is not None:  # A resumed run skipped the last one.
            self._restart_clock()
        self._batch = _read_batch(inputs)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Add the batch and its time to the totals."""
        if self._batch is not None and self._batch.mask is not None:
            self._totals.add(self._batch.mask, self._batch.rows)
        self._batch = None
        self._totals.seconds += time.perf_counter() - self._clock
        self._restart_clock()

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **_: Any) -> None:
        """Add the figures about packing to a training log, and start new totals."""
        if "loss" in logs and self._totals.tokens:
            logs.update(self._totals.figures())
            self._totals = _Totals()

    def _restart_clock(self, *args: Any, **kwargs: Any) -> None:
        self._clock = time.perf_counter()

    on_substep_end = on_step_end
    on_train_end = _stop_sharing
    on_evaluate = _restart_clock
    on_save = _restart_clock


def train_with_callback(trainer: Any, call: HookedCall) -> Any:
    """Run one call of ``trainer.train``, with the changes to the Trainer that its `Callback` asks for."""
    callback = _callback_of(trainer)
    if callback is None:
        return call.run()
    with ExitStack() as changes:
        changes.callback(callback._stop_sharing)
        if context_parallel_size() > 1:
            # It goes first, so that the other callbacks see the mean of the ranks' gradients.
            trainer.callback_handler.callbacks.sort(key=lambda other: other is not callback)
        if callback._token_mean:
            step = TokenMeanStep(trainer, callback._library)
            changes.enter_context(step.hooked())
            changes.enter_context(replaced(callback, "_token_mean_step", step))
        return call.run()


@contextmanager
def sharded_evaluation(trainer: Any, *, needs_logits: bool) -> Iterator[None]:
    """Share out the rows that the Trainer evaluates in a ``with`` block, if it has the callback and ranks to share."""
    callback = _callback_of(trainer)
    generates = getattr(trainer, "do_generation", False) or getattr(trainer.args, "predict_with_generate", False)
    if callback is None or generates or context_parallel_size() == 1:
        yield
        return
    with (
        callback._sharing(trainer.model) as sharded,
        replaced(sharded, "evaluating", True),
        replaced(sharded, "needs_logits", needs_logits),
    ):
        yield


def _callback_of(trainer: Any) -> Callback | None:
    return next((each for each in trainer.callback_handler.callbacks if isinstance(each, Callback)), None)


def _gradient_of(parameter: Tensor) -> Tensor | None:
    """Return a parameter's gradient, which ``amp_master_grad`` keeps under another name."""
    main_grad = getattr(parameter, "main_grad", None)
    return parameter.grad if main_grad is None else main_grad


def _contiguous(gradient: Tensor | None) -> Tensor | None:
    # With amp_master_grad, an earlier hook has moved the gradient to main_grad.
    return None if gradient is None else gradient.contiguous()


def _warn_of_removed_columns(loader: Any, args: Any) -> None:
    """Warn if the Trainer may have removed columns that `FlashMaskCollator` reads.

    A callback sees the dataset only once its columns are gone, so it can't tell which there were.
    """
    ours = isinstance(getattr(loader, "collate_fn", None), FlashMaskCollator)
    if ours and args.remove_unused_columns and isinstance(loader.dataset, import_module("datasets").Dataset):
        warnings.warn(
            f"With remove_unused_columns=True, FlashMaskCollator gets only the columns {loader.dataset.column_names}. "
            "If the dataset had prompt_length, a loss mask such as completion_mask, or document marks such as "
            "seq_lengths, they have no effect; set remove_unused_columns=False.",
            stacklevel=2,
        )


def _check_sampler(sampler: PackedBatchSampler, args: Any) -> None:
    """Refuse a sampler that shares out its batches among other ranks than the Trainer's data-parallel ones."""
    if (sampler.nranks, sampler.local_rank) != (args.dataset_world_size, args.dataset_rank):
        raise ValueError(
            f"PackedBatchSampler has num_replicas={sampler.nranks} and rank={sampler.local_rank}, but ranks that share "
            f"a model must share batches: pass args.dataset_world_size={args.dataset_world_size} and "
            f"args.dataset_rank={args.dataset_rank}"
        )

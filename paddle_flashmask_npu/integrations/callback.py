"""The part of ``FlashMaskCallback`` that is the same for both trainers."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from paddle import Tensor, nn
from paddle.distributed import fleet

from .._core.checks import check_choice, check_int
from ..collator import FlashMaskCollator
from ..masks import FlashMask
from ..packing import PackedBatchSampler
from ..parallel import ContextParallel
from .batches import INDICES, batch_mask, document_lengths
from .decoders import DecoderHook, context_parallel_size, token_shape
from .patches import hooks_of
from .sharding import LanguageModelHook, Sharding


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


class Callback:
    """Runs context parallelism, reorders a `PackedBatchSampler` for each epoch, and logs what packing gains."""

    def __init__(
        self,
        *,
        algorithm: str = "adaptive",
        ulysses_degree: int = 1,
        kv_cache: str | None = None,
        cache_interval: int | None = None,
    ) -> None:
        check_choice("kv_cache", kv_cache, (None, "half", "full"))
        self._algorithm = algorithm
        self._ulysses_degree = check_int("ulysses_degree", ulysses_degree, minimum=1)
        self._kv_cache = kv_cache or (None if cache_interval is None else "full")
        self._cache_interval = 0 if cache_interval is None else check_int("cache_interval", cache_interval)
        self._totals = _Totals()
        self._clock = time.perf_counter()
        self._epoch = 0
        self._batch: dict[str, Any] | None = None
        self._gradient_hooks: list[Any] = []
        self._sharded: set[LanguageModelHook] = set()

    def __getattr__(self, name: str) -> Any:
        # In place of a TrainerCallback base class, so that this module imports without either trainer.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _check_arguments(self, args: Any) -> None:
        """Raise a ValueError for training arguments that only this library has, and that we can't serve."""
        raise NotImplementedError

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
        hooks = set(hooks_of(model, LanguageModelHook))
        shared = {id(parameter) for hook in hooks for parameter in hook.model.parameters()}
        trained = {name: parameter for name, parameter in model.named_parameters() if not parameter.stop_gradient}
        outside = [name for name, parameter in trained.items() if id(parameter) not in shared]
        if outside:
            raise ValueError(
                f"context parallelism serves causal language models, and {type(model).__name__} trains {outside[0]} "
                "outside one; train it with data, sharding or tensor parallelism"
            )
        group = fleet.get_hybrid_communicate_group().get_sep_parallel_group()
        cp = ContextParallel(group, self._algorithm, ulysses_degree=self._ulysses_degree)
        self._sharded = hooks
        for hook in hooks:
            hook.sharding = Sharding(cp=cp, kv_cache=self._kv_cache, cache_interval=self._cache_interval)
        args.split_inputs_sequence_dim = False  # The Trainer's own split knows nothing of masks.
        # Paddle's fused all-reduce scrambles a strided gradient, which a weight used through .t() gets.
        self._gradient_hooks += [parameter.register_hook(_contiguous) for parameter in trained.values()]

    def _stop_sharing(self, *args: Any, **kwargs: Any) -> None:
        """Undo `_start_sharing`, so that the model runs whole rows again."""
        while self._sharded:
            self._sharded.pop().sharding = None
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        """Give a `PackedBatchSampler` its epoch. PaddleFormers does that only for its own samplers."""
        if isinstance(sampler := getattr(train_dataloader, "batch_sampler", None), PackedBatchSampler):
            sampler.set_epoch(self._epoch)
            self._epoch += 1
        self._restart_clock()

    def on_load_data_end(self, args: Any, state: Any, control: Any, *, inputs: Any, **_: Any) -> None:
        """Keep the batch, to count it once it has been trained on."""
        if self._batch is not None:  # A resumed run skipped the last one.
            self._restart_clock()
        self._batch = dict(inputs) if isinstance(inputs, Mapping) else {}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        """Add the batch and its time to the totals."""
        inputs = self._batch or {}
        self._batch = None
        if getattr(inputs.get("input_ids"), "ndim", None) == 2:
            batch, length = token_shape(inputs)
            mask = batch_mask(inputs.get(INDICES), inputs.get("attention_mask"), batch, length, length)
            self._totals.add(mask, batch)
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

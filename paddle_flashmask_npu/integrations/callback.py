"""What the two trainers' callbacks have in common."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from paddle.distributed import fleet

from .._core.checks import check_choice, check_int
from ..collator import FlashMaskCollator
from ..masks import FlashMask
from ..packing import PackedBatchSampler
from ..parallel import ContextParallel
from .batches import INDICES, batch_mask, document_lengths
from .decoders import DecoderHook, context_parallel_size, token_shape
from .models import hooks_of
from .sharding import LanguageModelHook, Sharding


@dataclass
class _Totals:
    """Of the batches trained on since the last log."""

    seconds: float = 0.0
    real_tokens: int = 0
    tokens: int = 0
    padded_tokens: int = 0
    visible_pairs: float = 0.0
    pairs: int = 0

    def add(self, mask: FlashMask, batch: int) -> None:
        lengths, copies = document_lengths(mask), batch // mask.shape[0]
        self.real_tokens += int(lengths.sum()) * copies
        self.tokens += batch * mask.num_keys
        self.padded_tokens += max(len(lengths) * copies * int(lengths.max(initial=0)), batch * mask.num_keys)
        self.visible_pairs += mask.visible_pairs * copies / mask.shape[1]
        self.pairs += batch * mask.num_keys**2

    def figures(self) -> dict[str, float]:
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
        """The options matter only under context parallelism.

        Args:
            algorithm, ulysses_degree: As in `ContextParallel`.
            kv_cache: ``"half"`` keeps other ranks' keys for backward, and ``"full"`` their values too.
            cache_interval: ``n`` caches only layers 0, ``n + 1``, ``2 (n + 1)``... Alone, it implies ``"full"``.
        """
        check_choice("kv_cache", kv_cache, (None, "half", "full"))
        self._algorithm, self._ulysses_degree = algorithm, check_int("ulysses_degree", ulysses_degree, minimum=1)
        self._kv_cache = kv_cache or (None if cache_interval is None else "full")
        self._cache_interval = 0 if cache_interval is None else check_int("cache_interval", cache_interval)
        self._totals, self._clock, self._epoch = _Totals(), time.perf_counter(), 0
        self._batch: Any = None
        self._gradient_hooks: list[Any] = []
        self._sharded: set[LanguageModelHook] = set()

    def __getattr__(self, name: str) -> Any:
        # In place of a TrainerCallback base class, so that this module imports without either trainer.
        if name.startswith("on_"):
            return lambda *args, **kwargs: None
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _check_arguments(self, args: Any) -> None:
        raise NotImplementedError

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: Any, train_dataloader: Any, **_: Any
    ) -> None:
        for name in ("to_static", "enable_auto_parallel"):
            if getattr(args, name):
                raise ValueError(f"{name} is not supported, as each batch's mask is made on the host; set it to False")
        self._check_arguments(args)
        if not any(hooks_of(model, DecoderHook)):
            raise ValueError(f"{type(model).__name__} would ignore a packed batch's mask; call enable(model) first")
        _warn_of_removed_columns(train_dataloader, args)
        self._stop_sharing()  # A run that failed never reached its end.
        if context_parallel_size() > 1:
            self._share_sequences(args, model)
        if isinstance(sampler := getattr(train_dataloader, "batch_sampler", None), PackedBatchSampler):
            _check_sampler(sampler, args)
            self._epoch = state.global_step // max(len(sampler) // args.gradient_accumulation_steps, 1)
        self._totals = _Totals()

    def _share_sequences(self, args: Any, model: Any) -> None:
        stages = [option.value for option in args.sharding if option.value in ("stage2", "stage3")]
        if stages:
            raise ValueError(
                f"sharding={stages[0]!r} never adds up the context-parallel ranks' gradients; use 'stage1'"
            )
        hooks = set(hooks_of(model, LanguageModelHook))
        shared = {id(parameter) for hook in hooks for parameter in hook.model.parameters()}
        outside = [name for name, p in model.named_parameters() if not p.stop_gradient and id(p) not in shared]
        if outside:
            raise ValueError(
                f"context parallelism serves causal language models, and {type(model).__name__} trains {outside[0]} "
                "outside one; train it with data, sharding or tensor parallelism"
            )
        group = fleet.get_hybrid_communicate_group().get_sep_parallel_group()
        cp = ContextParallel(group, self._algorithm, ulysses_degree=self._ulysses_degree)
        self._sharded = hooks
        for hook in hooks:
            hook.sharding = Sharding(cp, self._kv_cache, self._cache_interval)
        args.split_inputs_sequence_dim = False  # The Trainer's own split knows nothing of masks.
        # Paddle's fused all-reduce scrambles a strided gradient, which a weight used through .t() gets.
        trained = (parameter for parameter in model.parameters() if not parameter.stop_gradient)
        self._gradient_hooks += [parameter.register_hook(_contiguous) for parameter in trained]

    def _stop_sharing(self, *args: Any, **kwargs: Any) -> None:
        while self._sharded:
            self._sharded.pop().sharding = None
        while self._gradient_hooks:
            self._gradient_hooks.pop().remove()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, *, train_dataloader: Any, **_: Any) -> None:
        # PaddleFormers does this only for its own samplers.
        if isinstance(sampler := getattr(train_dataloader, "batch_sampler", None), PackedBatchSampler):
            sampler.set_epoch(self._epoch)
            self._epoch += 1
        self._restart_clock()

    def on_load_data_end(self, args: Any, state: Any, control: Any, *, inputs: Any, **_: Any) -> None:
        if self._batch is not None:  # A resumed run skipped the last one.
            self._restart_clock()
        self._batch = dict(inputs) if isinstance(inputs, Mapping) else {}

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        inputs, self._batch = self._batch or {}, None
        if getattr(inputs.get("input_ids"), "ndim", None) == 2:
            batch, length = token_shape(inputs)
            self._totals.add(
                batch_mask(inputs.get(INDICES), inputs.get("attention_mask"), batch, length, length), batch
            )
        self._totals.seconds += time.perf_counter() - self._clock
        self._restart_clock()

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, Any], **_: Any) -> None:
        if "loss" in logs and self._totals.tokens:
            logs.update(self._totals.figures())
            self._totals = _Totals()

    def _restart_clock(self, *args: Any, **kwargs: Any) -> None:
        self._clock = time.perf_counter()

    on_substep_end = on_step_end
    on_train_end = _stop_sharing
    on_evaluate = on_save = _restart_clock


def _contiguous(gradient: Any) -> Any:
    # With amp_master_grad, an earlier hook has moved the gradient to main_grad.
    return None if gradient is None else gradient.contiguous()


def _warn_of_removed_columns(loader: Any, args: Any) -> None:
    """A callback sees the dataset only once its columns are gone, so it can't tell which there were."""
    ours = isinstance(getattr(loader, "collate_fn", None), FlashMaskCollator)
    if ours and args.remove_unused_columns and isinstance(loader.dataset, import_module("datasets").Dataset):
        warnings.warn(
            f"With remove_unused_columns=True, FlashMaskCollator gets only the columns {loader.dataset.column_names}. "
            "If the dataset had prompt_length, its prompts are now trained on; set remove_unused_columns=False.",
            stacklevel=2,
        )


def _check_sampler(sampler: PackedBatchSampler, args: Any) -> None:
    if (sampler.nranks, sampler.local_rank) != (args.dataset_world_size, args.dataset_rank):
        raise ValueError(
            f"PackedBatchSampler has num_replicas={sampler.nranks} and rank={sampler.local_rank}, but ranks that share "
            f"a model must share batches: pass args.dataset_world_size={args.dataset_world_size} and "
            f"args.dataset_rank={args.dataset_rank}"
        )

"""Real tokens per second through a real Trainer: packed with FlashMask, padded, and packed under a dense mask.

    .venv-paddlenlp/bin/python tools/benchmarks/trainers.py paddlenlp
    .venv-paddleformers/bin/python tools/benchmarks/trainers.py paddleformers

All three train the same small Llama on the same eight documents a step, and must log the same losses. The two peers use
the library's own attention. Everything runs on one thread, and is timed by the process's CPU clock.

In each round the three take one step each, in turn, so that a machine's changing speed affects them alike. A step is
the forward pass, the backward pass and the optimizer. The first round warms up and is not counted. A rate comes from
the median step. The speed-up is the median, over the rounds, of the faster peer's time divided by FlashMask's.
"""

import argparse
import os
import statistics
import tempfile
import time
from importlib import import_module

os.environ.update(OMP_NUM_THREADS="1", FLASHMASK_NUM_THREADS="1")

import numpy as np
import paddle
from timing import median_ratio

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import integrations

DOCUMENTS_AT_8K = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])
MODEL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


def padded(documents):
    """Return the padded batch that a script without this package would make."""
    ids = np.zeros((len(documents), max(map(len, documents))), np.int64)
    for row, document in zip(ids, documents, strict=True):
        row[: len(document)] = document
    labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)))
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "labels": np.where(labels, labels, -100)}


def densely_packed(documents):
    """Return one packed row, with a length-by-length mask in place of the indices."""
    batch = fm.FlashMaskCollator()(documents)
    batch["attention_mask"] = fm.FlashMask(batch.pop("attn_mask_startend_row_indices"), causal=True).to_dense()
    return batch


def new_model(trainer, layers):
    """Return a small Llama, with the same weights every time."""
    paddle.seed(0)
    llama = f"{trainer}.transformers.llama"
    own = {"fuse_rms_norm": False} if trainer == "paddleformers" else {}
    config = import_module(f"{llama}.configuration").LlamaConfig(**MODEL, **own, num_hidden_layers=layers)
    return import_module(f"{llama}.modeling").LlamaForCausalLM(config)


def train_one_step(trainer, model, collate, documents):
    """Return the seconds that a Trainer's step on these documents takes, and the loss that it logs."""
    library = import_module(f"{trainer}.trainer")
    seen = {}

    class Stopwatch(library.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            seen["start"] = time.process_time()

        def on_step_end(self, *args, **kwargs):
            seen["end"] = time.process_time()

        def on_log(self, *args, logs, **kwargs):
            seen.update(logs)

    with tempfile.TemporaryDirectory() as folder:
        args = library.TrainingArguments(
            output_dir=folder,
            device="cpu",
            num_train_epochs=1,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            amp_master_grad=False,
        )
        library.Trainer(
            model=model,
            args=args,
            train_dataset=[documents],
            data_collator=lambda items: collate(items[0]),
            callbacks=[Stopwatch()],
        ).train()
    return seen["end"] - seen["start"], seen["loss"]


def compare(trainer, tokens, layers, steps):
    """Print one line of the table, for packed rows of about this many tokens."""
    rng = np.random.default_rng(0)
    lengths = DOCUMENTS_AT_8K * tokens // 8192
    documents = [rng.integers(3, MODEL["vocab_size"], length).tolist() for length in lengths]
    collators = {"FlashMask": fm.FlashMaskCollator(trainer), "padded": padded, "dense": densely_packed}
    models = {name: new_model(trainer, layers) for name in collators}
    getattr(integrations, trainer).enable(models["FlashMask"])

    seconds = {name: [] for name in collators}
    for _ in range(1 + steps):
        losses = []
        for name, collate in collators.items():
            step_seconds, loss = train_one_step(trainer, models[name], collate, documents)
            seconds[name].append(step_seconds)
            losses.append(loss)
        np.testing.assert_allclose(losses, losses[0], rtol=1e-4)

    timed = {name: times[1:] for name, times in seconds.items()}
    rates = [lengths.sum() / statistics.median(times) for times in timed.values()]
    faster_peer = min(timed["padded"], timed["dense"], key=statistics.median)
    speed_up = median_ratio(faster_peer, timed["FlashMask"])
    print(f"{tokens:>6}", *(f"{rate:>10.0f}" for rate in rates), f"{speed_up:>9.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", choices=("paddlenlp", "paddleformers"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192], help="the lengths of a packed row")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--layers", type=int, default=1, help="the model's depth")
    options = parser.parse_args()
    import_module(f"{options.trainer}.utils.log").logger.set_level("ERROR")
    print("Real tokens per second, and FlashMask's speed-up over the faster of the other two.")
    print("tokens  FlashMask     padded      dense    speed-up")
    for tokens in options.tokens:
        compare(options.trainer, tokens, options.layers, options.steps)


if __name__ == "__main__":
    main()

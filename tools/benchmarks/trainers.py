"""Real tokens per second through a real Trainer: packed with FlashMask, padded, and packed under a dense mask.

    .venv-paddlenlp/bin/python tools/benchmarks/trainers.py paddlenlp
    .venv-paddleformers/bin/python tools/benchmarks/trainers.py paddleformers

All three train the same small Llama on the same eight documents a step, and must log the same losses. The two peers use
the library's own attention. Everything runs on one thread, and is timed by the process's CPU clock.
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

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import integrations

DOCUMENTS_AT_8K = np.array([1311, 97, 2460, 533, 1790, 41, 868, 1092])
MODEL = {
    "vocab_size": 1024,
    "hidden_size": 128,
    "intermediate_size": 344,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


class Repeated(paddle.io.Dataset):
    """Each item is one step's documents."""

    def __init__(self, documents, steps):
        self.documents, self.steps = documents, steps

    def __len__(self):
        return self.steps

    def __getitem__(self, step):
        return self.documents


def padded(documents):
    ids = np.zeros((len(documents), max(map(len, documents))), np.int64)
    for row, document in zip(ids, documents, strict=True):
        row[: len(document)] = document
    labels = np.pad(ids[:, 1:], ((0, 0), (0, 1)))
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "labels": np.where(labels, labels, -100)}


def densely_packed(documents):
    batch = fm.FlashMaskCollator()(documents)
    batch["attention_mask"] = fm.FlashMask(batch.pop("attn_mask_startend_row_indices"), causal=True).to_dense()
    return batch


def new_model(trainer):
    paddle.seed(0)
    llama = f"{trainer}.transformers.llama"
    own = {"fuse_rms_norm": False} if trainer == "paddleformers" else {}
    config = import_module(f"{llama}.configuration").LlamaConfig(**MODEL, **own)
    return import_module(f"{llama}.modeling").LlamaForCausalLM(config)


def train(trainer, model, collate, dataset):
    """The seconds that each step took, and its loss."""
    library, clock, losses = import_module(f"{trainer}.trainer"), [], []

    class Stopwatch(library.TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            clock.append(-time.process_time())

        def on_step_end(self, *args, **kwargs):
            clock[-1] += time.process_time()

        def on_log(self, *args, logs, **kwargs):
            losses.extend([logs["loss"]] if "loss" in logs else [])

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
            train_dataset=dataset,
            data_collator=lambda items: collate(items[0]),
            callbacks=[Stopwatch()],
        ).train()
    return clock, losses


def compare(trainer, tokens, steps):
    rng = np.random.default_rng(0)
    documents = [rng.integers(3, MODEL["vocab_size"], n).tolist() for n in DOCUMENTS_AT_8K * tokens // 8192]
    rates, losses = {}, {}
    for name, collate in (("FlashMask", fm.FlashMaskCollator(trainer)), ("padded", padded), ("dense", densely_packed)):
        model = new_model(trainer)
        if name == "FlashMask":
            getattr(integrations, trainer).enable(model)
        seconds, losses[name] = train(trainer, model, collate, Repeated(documents, steps + 1))
        rates[name] = sum(map(len, documents)) / statistics.median(seconds[1:])
        np.testing.assert_allclose(losses[name], losses["FlashMask"], rtol=1e-4)
    ratio = rates["FlashMask"] / max(rates["padded"], rates["dense"])
    print(f"{tokens:>6}", *(f"{rate:>10.0f}" for rate in rates.values()), f"{ratio:>17.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trainer", choices=("paddlenlp", "paddleformers"))
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192], help="the lengths of a packed row")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up")
    options = parser.parse_args()
    import_module(f"{options.trainer}.utils.log").logger.set_level("ERROR")
    print("tokens  FlashMask     padded      dense  over the better")
    for tokens in options.tokens:
        compare(options.trainer, tokens, options.steps)


if __name__ == "__main__":
    main()

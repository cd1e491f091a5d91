"""Streams, token values and chats through the real Trainer, against the stock model run on each sample alone.

The recipes of docs/padding.md are run as they stand there. Run as a module, this file is one rank of a test.
"""

import json
import pickle
import re
import runpy
import sys
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import paddle_flashmask_npu as fm

from ..pages import ROOT, python_blocks
from ..parallel.launch import launch
from .trainers import (
    INDICES,
    NAME,
    Recorder,
    assert_close,
    documents,
    enabled_model,
    gradients,
    library,
    logits_alone,
    only_paddleformers,
    only_paddlenlp,
    tiny_model,
    training_arguments,
)

pytestmark = pytest.mark.slow
CAPACITY = 32
SAMPLES = documents([5, 17, 9, 40, 3, 22, 12, 7, 30, 11, 2, 14, 8, 19])
PIECES = [
    sample["input_ids"][i : i + CAPACITY] for sample in SAMPLES for i in range(0, len(sample["input_ids"]), CAPACITY)
]
STREAM, IN_STEP, WEIGHTED = (
    code.replace("paddlenlp", NAME) for runner, code in python_blocks("docs/padding.md") if runner
)


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Otherwise `datasets` reports each load to its makers, even that of a local file."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")


class RowRecorder(Recorder):
    """Also keeps the ids of the documents in each batch that was loaded."""

    def __init__(self):
        super().__init__()
        self.rows = []

    def on_load_data_end(self, args, state, control, inputs, **options):
        super().on_load_data_end(args, state, control, inputs, **options)
        bounds = np.unique(inputs[INDICES].numpy())[:-1]
        self.rows.append([part.tolist() for part in np.split(inputs["input_ids"].numpy()[0], bounds)])


def frozen_arguments(folder, **settings):
    """The weights stay as they are, so that every step can be compared with a fresh stock model."""
    return training_arguments(folder, **{"learning_rate": 0.0, "per_device_train_batch_size": 1} | settings)


def run(trainer, checkpoint=None):
    recorder = RowRecorder()
    trainer.add_callback(recorder)
    with paddle.utils.unique_name.guard():  # The optimizer's state gets the names of a new process.
        trainer.train(checkpoint)
    return recorder


def run_on(dataset, args, collator, trainer_class=library.Trainer):
    return run(trainer_class(model=enabled_model(), args=args, train_dataset=dataset, data_collator=collator))


def alone(samples):
    """The stock model's weighted mean loss and its gradients. A token's weight is that of predicting it."""
    stock = tiny_model()
    total = 0
    total_weight = 0
    for sample in samples:
        ids = sample["input_ids"]
        weights = np.float32(sample.get("weights", [1] * len(ids)))[1:]
        log_probs = paddle.nn.functional.log_softmax(logits_alone(stock, [sample])[0, :-1])
        targets = np.eye(log_probs.shape[-1], dtype=np.float32)[ids[1:]] * weights[:, None]
        total -= (log_probs * paddle.to_tensor(targets)).sum()
        total_weight += float(weights.sum())
    loss = total / total_weight
    loss.backward()
    return {"loss": float(loss), "gradients": gradients(stock)}


def assert_steps_follow(recorder, steps):
    """``steps`` holds each step's samples."""
    assert len(recorder.losses) == len(steps) > 0
    for loss, step_gradients, samples in zip(recorder.losses, recorder.gradients, steps, strict=True):
        assert_close({"loss": loss, "gradients": step_gradients}, alone(samples))


def as_samples(row):
    return [{"input_ids": ids} for ids in row]


def write_files(folder):
    for number in range(2):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in SAMPLES[number::2]))


def stream_recipe(folder, args):
    names = {"files": sorted(map(str, folder.glob("*.jsonl"))), "model": enabled_model(), "args": args}
    exec(STREAM.replace("4096", str(CAPACITY)), names)
    return names


def first_pass(rows):
    """The documents of a run's first rows, which hold as many as the stream does."""
    return sorted(islice((ids for row in rows for ids in row), len(PIECES)))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_from_files_trains_as_its_samples_do_alone(workers, tmp_path):
    write_files(tmp_path)
    args = frozen_arguments(tmp_path, max_steps=8, dataloader_num_workers=workers)
    recorder = run(stream_recipe(tmp_path, args)["trainer"])
    assert first_pass(recorder.rows) == sorted(PIECES)
    assert_steps_follow(recorder, [as_samples(row) for row in recorder.rows[:8]])


def test_a_stream_resumes_at_the_row_where_it_stopped(tmp_path):
    def run_from(checkpoint):
        args = frozen_arguments(tmp_path, learning_rate=1e-3, max_steps=6, save_strategy="steps", save_steps=3)
        return run(stream_recipe(tmp_path, args)["trainer"], checkpoint)

    write_files(tmp_path)
    whole = run_from(None)
    resumed = run_from(str(tmp_path / "checkpoint-3"))
    assert len(whole.batches) == 6
    assert resumed.batches == whole.batches[3:]
    assert_close(resumed.losses, whole.losses[3:])


def be_a_rank(folder):
    """Train past the end of the stream, and then read shares of 2 and 3 rows in step."""
    names = stream_recipe(folder, frozen_arguments(folder, max_steps=5, sharding=""))
    recorder = run(names["trainer"])
    exec(IN_STEP, names)
    rank = paddle.distributed.get_rank()
    own_rows = list(names["in_step"](fm.pack_stream([[rank]] * (2 + rank), 1)))
    result = {"rows": recorder.rows, "gradients": recorder.gradients, "own_rows": own_rows}
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(result))


def test_two_ranks_share_a_stream_and_keep_step(tmp_path):
    write_files(tmp_path)
    launch(2, ["-m", __name__, tmp_path], timeout=600)
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2))
    steps = list(zip(first["rows"], second["rows"], strict=True))
    assert len(steps) == 5
    assert first_pass(row for step in steps for row in step) == sorted(PIECES)
    for step, rows in enumerate(steps):
        one, other = (alone(as_samples(row))["gradients"] for row in rows)
        for rank in (first, second):
            assert_close(rank["gradients"][step], {name: (one[name] + other[name]) / 2 for name in one})
    assert (first["own_rows"], second["own_rows"]) == ([[[0]]] * 2, [[[1]]] * 2)


@only_paddlenlp
@pytest.mark.parametrize("mask", ["dense", "indices"])
@pytest.mark.parametrize("packer", ["ZeroPaddingIterableDataset", "ZeroPaddingMapDataset"])
def test_paddlenlps_own_packers(packer, mask, tmp_path):
    records = []
    for ids in PIECES[:3] + PIECES[4:8]:
        records.append({"input_ids": ids, "labels": [*ids[1:], -100], "position_ids": list(range(len(ids)))})
        if mask == "indices":
            records[-1][INDICES] = [len(ids)] * len(ids)
    dataset = getattr(import_module("paddlenlp.datasets"), packer)(records, None, CAPACITY)
    args = frozen_arguments(tmp_path, max_steps=1, per_device_train_batch_size=8)
    assert_steps_follow(run_on(dataset, args, fm.FlashMaskCollator(NAME, shift_labels=False)), [records])


@only_paddleformers
@pytest.mark.parametrize("truncate_packing", [False, True])
def test_paddleformers_own_packer(truncate_packing, tmp_path):
    from paddleformers.datasets.SFTDataset import IteratorSFTDataset

    texts = PIECES[:3] + PIECES[4:8]
    lines = [json.dumps({"messages": [{"role": "assistant", "content": " ".join(map(str, ids))}]}) for ids in texts]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    tokenizer = SimpleNamespace(
        special_tokens_map={},
        eos_token_id=2,
        tokenize=str.split,
        convert_tokens_to_ids=lambda tokens: [int(token) if token.isdigit() else 1 for token in tokens],
    )
    dataset = IteratorSFTDataset(
        tokenizer=tokenizer,
        task_group=tmp_path / "data.jsonl",
        task_group_prob="1",
        sub_dataset_type="messages",
        mix_strategy="concat",
        random_seed=0,
        num_samples_each_epoch=len(texts),
        max_seq_len=sum(len(ids) + 1 for ids in texts) if truncate_packing else CAPACITY,
        use_template=False,
        is_valid=True,
        is_pretraining=True,
        packing=True,
        truncate_packing=truncate_packing,
    )
    args = frozen_arguments(tmp_path, max_steps=1, per_device_train_batch_size=8)
    assert_steps_follow(run_on(dataset, args, fm.FlashMaskCollator(NAME)), [as_samples([*ids, 2] for ids in texts)])
    (first_record, *_), *_ = dataset
    first_record.images = ["picture.png"]
    with pytest.raises(ValueError, match=r"Sample 0.*pixel_values"):
        fm.FlashMaskCollator(NAME)([[first_record]])


def weighted_samples():
    """Plain samples and a nested group, and the same as one sample for each sequence."""
    rng = np.random.default_rng(0)
    plain = [{"input_ids": ids, "weights": rng.uniform(size=len(ids)).tolist()} for ids in PIECES[:3]]
    system, question, *answers = (sample["input_ids"] for sample in documents([6, 4, 3, 5, 2], seed=1))
    weights = [rng.uniform(size=len(answer)).tolist() for answer in answers]
    nested = {"prompt_ids": question, "answer_ids": answers[:2]}
    group = {"prompt_ids": system, "answer_ids": [nested, answers[2]], "weights": weights}
    prompts = [system + question, system + question, system]
    separate = [
        {"input_ids": prompt + answer, "weights": [0] * len(prompt) + own}
        for prompt, answer, own in zip(prompts, answers, weights, strict=True)
    ]
    return [*plain, group], plain + separate


def weighted_recipe():
    names = {"Trainer": library.Trainer, "paddle": paddle, "fm": fm}
    exec(WEIGHTED, names)
    return names


def test_label_fields_weigh_the_loss_of_samples_and_nested_answers(tmp_path):
    samples, separate = weighted_samples()
    names = weighted_recipe()
    args = frozen_arguments(tmp_path, per_device_train_batch_size=len(samples))
    assert_steps_follow(run_on(samples, args, names["collate"], names["WeightedTrainer"]), [separate])


def test_token_fields_reach_the_trainer_beside_their_ids(tmp_path):
    class TypedTrainer(library.Trainer):
        """A token of type 1 stands for the id after its own."""

        def compute_loss(self, model, inputs, return_outputs=False):
            inputs["input_ids"] = inputs["input_ids"] + inputs.pop("token_type_ids")
            return super().compute_loss(model, inputs, return_outputs)

    rng = np.random.default_rng(0)
    samples = []
    for ids in PIECES[:3]:
        types = rng.integers(2, size=len(ids))
        samples.append({"input_ids": ids - types, "token_type_ids": types, "labels": ids})
    collator = fm.FlashMaskCollator(NAME, token_fields={"token_type_ids": 0}, pad_to_multiple_of=8)
    args = frozen_arguments(tmp_path, per_device_train_batch_size=len(samples))
    assert_steps_follow(run_on(samples, args, collator, TypedTrainer), [as_samples(PIECES[:3])])


TURNS = "{% for m in messages %}{{ m.role[0] }}CONTENT.{% endfor %}{{ 'a' if add_generation_prompt }}"
FORGETFUL = "{{ m.content[-1] if m.role == 'assistant' and not loop.last else m.content }}"


@pytest.mark.parametrize(
    ("content", "expected"),
    [("{{ m.content }}", ["ux.aYZ.uyy.aXZ."]), (FORGETFUL, ["ux.aYZ.", "ux.az.uyy.aXZ."])],
    ids=["a plain template", "a template that shortens earlier replies"],
)
def test_the_example_trains_on_every_reply_of_a_chat(content, expected, tmp_path, monkeypatch):
    """In ``expected``, a capital is trained on, and so is the full stop after it."""
    from tokenizers import Tokenizer
    from tokenizers.models import BPE

    vocabulary = {character: 3 + i for i, character in enumerate("uaxyz.")}
    Tokenizer(BPE(vocabulary, [])).save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": TURNS.replace("CONTENT", content)}))
    turns = zip(["user", "assistant", "user", "assistant", "user"], ["x", "yz", "yy", "xz", "z"], strict=True)
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": r, "content": c} for r, c in turns]}))

    main = runpy.run_path(str(ROOT / "examples" / "finetune.py"))["main"]
    recorder = Recorder()
    stock_train = library.Trainer.train

    def train(trainer):
        trainer.add_callback(recorder)
        return stock_train(trainer)

    monkeypatch.setattr(library.Trainer, "train", train)
    monkeypatch.setitem(main.__globals__, "load_model", lambda *_: tiny_model())
    main([str(tmp_path / "chat.jsonl"), "--trainer", NAME, "--model", str(tmp_path), "--output", str(tmp_path / "out")])
    samples = [
        {
            "input_ids": [vocabulary[character] for character in text.lower()],
            "weights": [character.isupper() or text[i - 1 : i + 1] == "Z." for i, character in enumerate(text)],
        }
        for text in expected
    ]
    assert_steps_follow(recorder, [samples])


def test_the_grpo_example_matches_separate_sequences_and_learns(capsys):
    sizes = "--layers 1 --heads 1 --prompt-length 6 --answer-length 3 --prompts 4 --steps 24 --learning-rate 0.02"
    runpy.run_path(str(ROOT / "examples" / "grpo.py"))["main"](["--trainer", NAME, *sizes.split()])
    output = capsys.readouterr().out
    assert float(re.search(r"by at most (\S+)\.", output)[1]) < 1e-5
    assert re.findall(r"(\d+) tokens", output) == [str(4 * 8 * (6 + 3)), str(4 * (5 + 8 * 3))]
    rewards = [float(reward) for reward in re.findall(r"mean reward (\S+)", output)]
    assert rewards[0] < 0.65 and rewards[-1] > 0.85


if __name__ == "__main__":
    be_a_rank(Path(sys.argv[1]))

"""Fine-tune a language model on packed rows, with PaddleNLP's or PaddleFormers' Trainer.

    python examples/finetune.py data.jsonl --trainer paddlenlp
    python -m paddle.distributed.launch --nproc_per_node 2 examples/finetune.py data.jsonl --context-parallel 2

Each line of the file is {"text": ...}, which is trained on whole, or {"prompt": ..., "response": ...} or
{"messages": [{"role": ..., "content": ...}, ...]}, of which every reply of the assistant is.
"""

import argparse
import json
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from os.path import commonprefix
from pathlib import Path

import paddle
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment
from tokenizers import Tokenizer

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import integrations

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS = ("paddlenlp", "paddleformers")
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = ("tokenizer*", "*_tokens*.json", "vocab.*", "merges.txt", "chat_template.*")


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installed = next(filter(find_spec, TRAINERS), None)
    parser.add_argument("data", type=Path, help="a JSONL file")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Hugging Face name, or a folder in that format")
    parser.add_argument("--trainer", choices=TRAINERS, default=installed, required=installed is None)
    parser.add_argument("--output", default="finetuned", help="the folder to save the model and its tokenizer in")
    parser.add_argument("--tokens", type=int, default=2048, help="the length of a packed row")
    parser.add_argument("--too-long", choices=("error", "split", "truncate"), default="error")
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--steps", type=int, default=-1, help="stop after this many steps")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--context-parallel", type=int, default=1, help="how many ranks share each row")
    return parser.parse_args(argv)


def model_folder(name):
    """Return the model's local folder. We download it, as the trainers' loaders look for a name on other hubs.

    Each file is asked for by name, since some mirrors serve a model's files and not their listing.
    """
    if Path(name).is_dir():
        return Path(name)
    folder = Path(hf_hub_download(name, "config.json")).parent
    for optional in ("generation_config.json", "chat_template.jinja", WEIGHT_INDEX):
        with suppress(EntryNotFoundError):
            hf_hub_download(name, optional)
    weights = {"model.safetensors"}
    if (folder / WEIGHT_INDEX).exists():
        weights = set(json.loads((folder / WEIGHT_INDEX).read_text(encoding="utf-8"))["weight_map"].values())
    for required in ("tokenizer.json", "tokenizer_config.json", *sorted(weights)):
        hf_hub_download(name, required)
    return folder


def load_model(trainer, folder):
    """Return the model in a local folder, in float32, as that trainer's class."""
    models = import_module(f"{trainer}.transformers")
    if trainer == "paddlenlp":
        # This script saves .pdparams alone. PaddleNLP also leaves one beside the weights that it has converted.
        from_torch = any(folder.glob("*.safetensors")) or not any(folder.glob("*.pdparams"))
        return models.AutoModelForCausalLM.from_pretrained(str(folder), dtype="float32", convert_from_torch=from_torch)
    config = models.AutoConfig.from_pretrained(str(folder))
    config.fuse_rms_norm = False  # That kernel needs a GPU.
    # Its embedding gives zeros for the pad id, which in SmolLM2 also ends each turn.
    pad_token_id = config.pad_token_id
    config.pad_token_id = None
    model = models.AutoModelForCausalLM.from_pretrained(
        str(folder), config=config, dtype="float32", load_checkpoint_format=None
    )
    model.config.pad_token_id = pad_token_id
    return model


def copy_tokenizer(folder, output):
    """Copy the tokenizer's files beside the saved model, so that the output can be passed back as --model."""
    for pattern in TOKENIZER_FILES:
        for path in filter(Path.is_file, folder.glob(pattern)):
            Path(output, path.name).write_bytes(path.read_bytes())


def token_text(token):
    """Return a special token's text. A tokenizer's config gives it as a string, as a record, or not at all."""
    return token["content"] if isinstance(token, dict) else token or ""


class JsonLines(paddle.io.Dataset):
    """The file's lines as samples for FlashMaskCollator."""

    def __init__(self, path, folder):
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
        self.special_tokens = {name: token_text(settings.get(name)) for name in ("bos_token", "eos_token")}
        separate = folder / "chat_template.jinja"
        template = separate.read_text(encoding="utf-8") if separate.exists() else settings.get("chat_template")
        self.template = template and SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
        self.samples = []
        for number, line in enumerate(path.read_text(encoding="utf-8").split("\n"), 1):
            if not line.strip():
                continue
            try:
                self.samples += self.read(json.loads(line))
            except (KeyError, TypeError, ValueError, TemplateError) as error:
                raise SystemExit(f"{path}:{number} needs text, messages, or prompt and response: {error!r}") from None

    def read(self, record):
        """Return the samples for one line of the file."""
        if "text" in record:
            return [{"input_ids": self.tokenizer.encode(record["text"] + self.special_tokens["eos_token"]).ids}]
        messages = record.get("messages") or [
            {"role": "user", "content": record["prompt"]},
            {"role": "assistant", "content": record["response"]},
        ]
        return [self.chat_sample(text, replies) for text, replies in self.chat_texts(messages)]

    def chat_texts(self, messages):
        """Yield a chat's text, with the range of characters of each reply in it.

        Most chats give one text. Some templates rewrite earlier turns, for example to drop their reasoning. A new text
        then begins, so that each reply follows what the model would have seen when it wrote that reply.
        """
        text = ""
        replies = []
        for i, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            prompt = self.render(messages[:i], add_generation_prompt=True)
            answered = self.render(messages[: i + 1], add_generation_prompt=False)
            if not answered.startswith(text):
                yield text, replies
                replies = []
            text = answered
            start = len(commonprefix([prompt, text]))  # noqa: RUF071 (these are texts, not paths)
            replies.append(range(start, len(text)))
        if not replies:
            raise ValueError("no message has the role assistant")
        yield text, replies

    def chat_sample(self, text, replies):
        """Return a sample that trains on each token whose last character lies in one of the replies."""
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        in_reply = [any(stop - 1 in reply for reply in replies) for _, stop in encoding.offsets]
        return {"input_ids": encoding.ids, "assistant_masks": in_reply}

    def render(self, messages, add_generation_prompt):
        """Return these messages, written out with the model's chat template."""
        if not self.template:
            raise ValueError("this model has no chat template, so it takes only text")
        return self.template.render(
            messages=messages, add_generation_prompt=add_generation_prompt, **self.special_tokens
        )

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, number):
        return self.samples[number]


def training_arguments(library, options):
    """Return the library's TrainingArguments. The two libraries name some settings differently."""
    if options.trainer == "paddlenlp":
        own = {"context_parallel_degree": options.context_parallel}
    else:
        own = {"sep_parallel_size": options.context_parallel, "save_checkpoint_format": None}
        if paddle.distributed.get_world_size() > 1:
            own["max_grad_norm"] = 0  # Among several ranks, PaddleFormers can clip only in mixed precision.
    return library.TrainingArguments(
        output_dir=options.output,
        device=paddle.get_device().partition(":")[0],
        num_train_epochs=options.epochs,
        max_steps=options.steps,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=1,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        amp_master_grad=False,
        **own,
    )


def main(argv=None):
    options = parse_arguments(argv)
    library = import_module(f"{options.trainer}.trainer")
    flashmask = getattr(integrations, options.trainer)
    args = training_arguments(library, options)
    folder = model_folder(options.model)
    dataset = JsonLines(options.data, folder)
    sampler = fm.PackedBatchSampler(
        [len(sample["input_ids"]) for sample in dataset.samples],
        options.tokens,
        num_replicas=args.dataset_world_size,
        rank=args.dataset_rank,
        too_long=options.too_long,
    )

    class PackedTrainer(library.Trainer):
        def _get_train_sampler(self):
            return sampler

    model = load_model(options.trainer, folder)
    flashmask.enable(model)
    trainer = PackedTrainer(
        model=model,
        args=args,
        train_dataset=sampler.cut(dataset),
        data_collator=fm.FlashMaskCollator(options.trainer, pad_to_multiple_of=options.context_parallel),
        callbacks=[flashmask.FlashMaskCallback(token_mean=True)],
    )
    trainer.train()
    if args.should_save:
        # PaddleFormers' default format needs a GPU when there are several ranks.
        model.save_pretrained(options.output, save_checkpoint_format=None)
        copy_tokenizer(folder, options.output)


if __name__ == "__main__":
    main()

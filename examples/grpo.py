"""Take a few GRPO steps on groups of answers that share one copy of their prompt.

    python examples/grpo.py --trainer paddlenlp

The policy is a small Llama with random weights, so nothing is downloaded. An answer's reward is the share of its ids
that are even. Before it trains, the script checks the log-probabilities against the stock model on each sequence
alone. It then times a forward and backward pass with and without the sharing.
"""

import argparse
import timeit
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import paddle

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import integrations

TRAINERS = ("paddlenlp", "paddleformers")
VOCABULARY = 256
HEAD_DIM = 32
CLIP = 0.2
UPDATES_PER_STEP = 2
TOLERANCE = 1e-4


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    installed = next(filter(find_spec, TRAINERS), None)
    parser.add_argument("--trainer", choices=TRAINERS, default=installed, required=installed is None)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=2, help="prompts in each step")
    parser.add_argument("--answers", type=int, default=8, help="answers to each prompt")
    parser.add_argument("--prompt-length", type=int, default=512)
    parser.add_argument("--answer-length", type=int, default=32)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=4, help=f"attention heads, of {HEAD_DIM} dimensions each")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    return parser.parse_args(argv)


def make_policy(options):
    """Return the trainer's Llama, at the size that the options give."""
    models = import_module(f"{options.trainer}.transformers")
    config = models.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=options.heads * HEAD_DIM,
        intermediate_size=3 * options.heads * HEAD_DIM,
        num_hidden_layers=options.layers,
        num_attention_heads=options.heads,
        max_position_embeddings=options.prompt_length + options.answer_length,
        use_cache=False,
        fuse_rms_norm=False,  # That kernel needs a GPU.
    )
    return models.LlamaForCausalLM(config)


def label_logits(policy, batch):
    """Return ``[labels, vocabulary]``: the logits of the row's labelled tokens, answer after answer."""
    names = ("input_ids", "position_ids", "attn_mask_startend_row_indices")
    logits = policy(**{name: paddle.to_tensor(batch[name]) for name in names}, return_dict=True).logits
    return logits[0].gather(paddle.to_tensor(np.flatnonzero(batch["labels"] != -100)))


def labelled(batch, name):
    """Return ``[labels]``: a label field's values at the row's labelled tokens."""
    return paddle.to_tensor(batch[name][batch["labels"] != -100])


def log_probs(policy, batch):
    """Return ``[labels]``: the log-probability of each token of each answer."""
    logits = label_logits(policy, batch)
    return -paddle.nn.functional.cross_entropy(logits, labelled(batch, "labels"), reduction="none").flatten()


@paddle.no_grad()
def sample_groups(policy, options, rng):
    """Return random prompts, each with the policy's answers, and the ``[prompts, answers, length]`` ids of those.

    For brevity this runs the whole row again for each token. A real job would call an inference engine.
    """
    prompts = rng.integers(VOCABULARY, size=(options.prompts, options.prompt_length))
    answers = np.zeros((options.prompts, options.answers, options.answer_length), np.int64)
    collate = fm.FlashMaskCollator(options.trainer)
    for i in range(options.answer_length):
        # An answer's last token is only a label, so it holds the place of the token to be drawn.
        logits = label_logits(policy, collate(as_groups(prompts, answers[..., : i + 1]))).numpy()
        last_logits = logits.reshape(options.prompts, options.answers, i + 1, VOCABULARY)[:, :, -1]
        answers[..., i] = (last_logits + rng.gumbel(size=last_logits.shape)).argmax(axis=-1)
    return as_groups(prompts, answers), answers


def as_groups(prompts, answers):
    return [{"prompt_ids": prompt, "answer_ids": group} for prompt, group in zip(prompts, answers, strict=True)]


def separate_sequences(groups):
    """Return a sample for each answer, with its own copy of the prompt."""
    return [
        {"input_ids": np.append(group["prompt_ids"], answer), "prompt_length": len(group["prompt_ids"])}
        for group in groups
        for answer in group["answer_ids"]
    ]


@paddle.no_grad()
def log_probs_alone(stock_policy, groups):
    """Return ``[labels]``, as `log_probs` does, from one plain forward pass for each sequence."""
    parts = []
    for sample in separate_sequences(groups):
        ids = paddle.to_tensor(sample["input_ids"])
        start = sample["prompt_length"]
        logits = stock_policy(input_ids=ids[None], return_dict=True).logits[0, start - 1 : -1]
        parts.append(paddle.nn.functional.log_softmax(logits).take_along_axis(ids[start:, None], axis=1))
    return paddle.concat(parts).flatten()


def compare_with_separate_sequences(policy, options, rng):
    """Check the log-probabilities of shared prompts, and print how much faster they make a pass."""
    flashmask = getattr(integrations, options.trainer)
    groups, _ = sample_groups(policy, options, rng)
    collate = fm.FlashMaskCollator(options.trainer)
    shared = collate(groups)
    separate = collate(separate_sequences(groups))

    flashmask.disable(policy)
    expected = log_probs_alone(policy, groups)
    flashmask.enable(policy)
    difference = float((log_probs(policy, shared) - expected).abs().max())
    print(f"Log-probabilities differ from those of separate sequences by at most {difference:.1e}.")
    if not difference <= TOLERANCE:
        raise SystemExit(f"That is more than {TOLERANCE}.")

    def seconds(batch):
        return min(timeit.repeat(lambda: log_probs(policy, batch).mean().backward(), number=1, repeat=3))

    separate_seconds = seconds(separate)
    shared_seconds = seconds(shared)
    policy.clear_gradients()
    print(f"Packed, a prompt for each answer: {separate['input_ids'].size:6} tokens, {separate_seconds:.3f} s a pass")
    print(f"Packed, each prompt once:         {shared['input_ids'].size:6} tokens, {shared_seconds:.3f} s a pass")
    print(f"Sharing the prompt gives {separate_seconds / shared_seconds:.1f} times the speed.")


def grpo_step(policy, optimizer, options, rng):
    """Draw answers, move the policy towards those that beat their group, and return the mean reward."""
    groups, answers = sample_groups(policy, options, rng)
    rewards = (answers % 2 == 0).mean(axis=-1)  # [prompts, answers]
    advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-6)
    with paddle.no_grad():
        old_log_probs = log_probs(policy, fm.FlashMaskCollator(options.trainer)(groups)).numpy().reshape(answers.shape)
    for i, group in enumerate(groups):
        # A label field holds a list for each answer, with a value for each of its tokens.
        group["advantages"] = [[advantage] * options.answer_length for advantage in advantages[i]]
        group["old_log_probs"] = old_log_probs[i]

    batch = fm.FlashMaskCollator(options.trainer, label_fields={"advantages": 0.0, "old_log_probs": 0.0})(groups)
    token_advantages = labelled(batch, "advantages")
    for _ in range(UPDATES_PER_STEP):
        ratio = (log_probs(policy, batch) - labelled(batch, "old_log_probs")).exp()
        objective = paddle.minimum(ratio * token_advantages, ratio.clip(1 - CLIP, 1 + CLIP) * token_advantages)
        (-objective.mean()).backward()
        optimizer.step()
        optimizer.clear_grad()
    return float(rewards.mean())


def main(argv=None):
    options = parse_arguments(argv)
    paddle.seed(0)
    rng = np.random.default_rng(0)
    policy = make_policy(options)
    getattr(integrations, options.trainer).enable(policy)
    compare_with_separate_sequences(policy, options, rng)

    optimizer = paddle.optimizer.Adam(options.learning_rate, parameters=policy.parameters())
    for step in range(options.steps):
        print(f"Step {step + 1}: mean reward {grpo_step(policy, optimizer, options, rng):.3f}")


if __name__ == "__main__":
    main()

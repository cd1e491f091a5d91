"""Objects that users store, and what each one does, through public names alone.

Run as a script on commit 39cba77, it wrote the files in ``0.1.0/``:

    PYTHONPATH=CHECKOUT_OF_THAT_COMMIT python tests/stored/samples.py tests/stored/0.1.0

Stored files are never made again. A release that changes a format adds a folder.
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import paddle

import paddle_flashmask_npu as fm
from paddle_flashmask_npu import masks, parallel

TOKENS = 24
CU_SEQLENS = ([0, 5, 16, 22], [0, 9, 14, 23])
PLAN_OPTIONS = {
    "adaptive": (3, {}),
    "ring": (4, {"algorithm": "ring", "inner_ring_size": 2}),
    "allgather": (2, {"algorithm": "allgather", "placement": "contiguous"}),
    "ulysses": (2, {"algorithm": "ulysses", "gather_kv": True}),
    "hybrid": (4, {"algorithm": "ring", "ulysses_degree": 2}),
    "used": (2, {}),
    "varlen": (3, {}),
}
LENGTHS = [5, 3, 19, 8, 3, 0, 7, 3, 12, 2, 5, 1]


def make_masks(run_ranks):
    used = masks.causal_document([4, 3])
    x = paddle.ones([1, 7, 1, 4])
    fm.flashmask_attention(x, x, x, used, window_size=2, backend="portable")
    assert used.startend_row_indices.size and used.visible_pairs and hash(used)
    indices = np.random.default_rng(0).integers(0, 8, (2, 2, 5, 4))
    return {
        "causal_document": masks.causal_document([2, 3]),
        "causal_as_two_way": fm.FlashMask([[[[3, 0], [3, 1], [3, 2]]]], causal=False),
        "batch_and_heads": fm.FlashMask(indices, causal=False, num_queries=7),
        "no_indices": masks.qk_sparse(12, dropped_rows=(4, 6)).with_window(5),
        "no_keys": masks.full(0, num_queries=3),
        "used": used,
    }


def mask_behaviour(mask):
    try:
        indices = mask.startend_row_indices.tolist()
    except ValueError:
        indices = None
    return {
        "shape": list(mask.shape),
        "dense": mask.to_dense().astype(int).tolist(),
        "starts": mask.starts.tolist(),
        "ends": mask.ends.tolist(),
        "causal": mask.causal,
        "indices": indices,
    }


def make_plans(run_ranks):
    mask = masks.join([masks.shared_question([[6, 4, 4]]), masks.prefix_lm(10, 4)])
    plans = {name: parallel.make_plan(mask, ranks, **options) for name, (ranks, options) in PLAN_OPTIONS.items()}
    plans["varlen"] = run_ranks(
        3, lambda group: parallel.ContextParallel(group).plan_varlen(*CU_SEQLENS, causal=True, num_tokens=TOKENS)
    )[0]
    plan_output("used", plans["used"], run_ranks)
    plan_behaviour(plans["used"])
    return plans


def plan_behaviour(plan):
    return {
        "mask": mask_behaviour(plan.mask),
        "num_tokens": plan.num_tokens,
        "positions": [plan.positions(rank).tolist() for rank in range(plan.world_size)],
        "load": plan.load,
        "kv_tokens_sent": plan.kv_tokens_sent,
    }


def plan_output(name, plan, run_ranks):
    """Attend under the plan. ALiBi makes the result depend on a varlen plan's diagonals."""
    world_size, options = PLAN_OPTIONS[name]
    inputs = np.sin(np.arange(3 * TOKENS * 4, dtype=np.float32) ** 2).reshape(3, 1, TOKENS, 2, 2)

    def attend(group):
        context = parallel.ContextParallel(group, **options)
        q, k, v = (context.shard(paddle.to_tensor(array), plan) for array in inputs)
        out = context.attention(q, k, v, plan, alibi_slopes=paddle.to_tensor([0.5, 0.25]))
        return context.gather(out, plan).numpy()

    return run_ranks(world_size, attend)[0]


def make_samplers(run_ranks):
    mid_epoch = fm.PackedBatchSampler(LENGTHS, 8, seed=5, num_replicas=2, rank=1, too_long="split")
    mid_epoch.set_epoch(3, step=2)
    return {
        "plain": fm.PackedBatchSampler(LENGTHS, 20),
        "truncated": fm.PackedBatchSampler(
            LENGTHS, 8, shuffle=False, num_replicas=3, rank=2, drop_last=True, too_long="truncate"
        ),
        "split_mid_epoch": mid_epoch,
    }


def sampler_behaviour(sampler):
    """This moves the sampler to another epoch."""
    dataset = sampler.cut([{"input_ids": list(range(100 * n, 100 * n + size))} for n, size in enumerate(LENGTHS)])
    behaviour = {
        "fields": [len(sampler), sampler.epoch, sampler.nranks, sampler.local_rank, sampler.shuffle, sampler.drop_last],
        "rest_of_epoch": list(sampler),
        "pieces": [np.asarray(dataset[n]["input_ids"]).tolist() for n in range(len(dataset))],
    }
    sampler.set_epoch(sampler.epoch + 1)
    return behaviour | {"next_epoch": list(sampler)}


def make_collators(run_ranks):
    return {
        "plain": fm.FlashMaskCollator(),
        "shifted": fm.FlashMaskCollator("paddlenlp", pad_token_id=9, pad_to_multiple_of=8, shift_labels=False),
        "prefix_lm": fm.FlashMaskCollator("paddleformers", prefix_lm=True),
        "preference": fm.FlashMaskCollator("paddlenlp", preference=True),
    }


def collator_behaviour(collator):
    """The batch that the collator makes of each kind of sample, or None where it refuses that kind."""
    labelled = [{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}, {"input_ids": [4, 5], "labels": [4, 5]}]
    prompted = [{"input_ids": [1, 2, 3, 4], "prompt_length": 2}, {"input_ids": [5, 6, 7], "prompt_length": 1}]
    answered = [{"prompt_ids": [1, 2], "answer_ids": [[3, 4], [5]]}]
    batches = []
    for samples in (labelled, prompted, answered):
        try:
            batches.append({name: np.asarray(field).tolist() for name, field in collator(samples).items()})
        except ValueError:
            batches.append(None)
    return batches


KINDS = {
    "mask": (make_masks, mask_behaviour),
    "plan": (make_plans, plan_behaviour),
    "sampler": (make_samplers, sampler_behaviour),
    "collator": (make_collators, collator_behaviour),
}
"""For each kind: a function that makes its objects by name, and one that describes an object in plain data.

The first takes ``run_ranks(world_size, function)``, which calls ``function(group)`` on every rank.
"""


def nsa_layer():
    sizes = {"compress_size": 4, "compress_stride": 2, "block_size": 4, "block_count": 4, "sliding_window": 5}
    return fm.NativeSparseAttention(8, 4, num_kv_heads=2, head_dim=4, value_dim=2, **sizes)


def nsa_output(layer):
    hidden_states = np.sin(np.arange(40 * 8, dtype=np.float32) ** 2).reshape(40, 8)
    return layer(paddle.to_tensor(hidden_states), [0, 29, 40]).numpy()


def write(folder, run_ranks):
    behaviours = {}
    outputs = {}
    for kind, (make, behaviour) in KINDS.items():
        for name, thing in make(run_ranks).items():
            (folder / f"{kind}-{name}.pickle").write_bytes(pickle.dumps(thing))
            behaviours[f"{kind}-{name}"] = behaviour(thing)
            if kind == "plan":
                outputs[f"{kind}-{name}"] = plan_output(name, thing, run_ranks)

    layer = nsa_layer()
    rng = np.random.default_rng(0)
    for parameter in layer.parameters():  # Some start as constants, which would hide a weight that failed to load.
        parameter.set_value(rng.normal(0, 0.5, parameter.shape).astype(np.float32))
    paddle.save(layer.state_dict(), str(folder / "nsa.pdparams"))
    np.savez(folder / "outputs.npz", nsa=nsa_output(layer), **outputs)
    lines = [f"{json.dumps(name)}: {json.dumps(value, separators=(',', ':'))}" for name, value in behaviours.items()]
    (folder / "behaviours.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    from tests.parallel import fabric  # Only 39cba77 has its double of a process group under this name.

    write(Path(sys.argv[1]), lambda world_size, function: fabric.Fabric(world_size).run(function))

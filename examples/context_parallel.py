"""Train a small language model on packed documents, with each sequence split over all ranks.

On accelerators:

    python -m paddle.distributed.launch --devices 0,1,2,3 examples/context_parallel.py

On the CPU:

    GLOO_SOCKET_IFNAME=lo PADDLE_DISTRI_BACKEND=gloo python -m paddle.distributed.launch \
        --nproc_per_node 2 --ips 127.0.0.1 --host 127.0.0.1 --start_port 29500 examples/context_parallel.py

The first rank also trains a copy of the model by itself, to show that the losses are the same.
"""

import argparse
from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import paddle_flashmask_npu as fm
from paddle_flashmask_npu.parallel import ContextParallel

VOCABULARY = 32
HEADS = 4
DIM = 16
IGNORED = -100


class Model(nn.Layer):
    """Only attention mixes tokens, so nothing else needs to know that they are spread over ranks."""

    def __init__(self, layers=2, width=HEADS * DIM):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.inputs = nn.LayerList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)) for _ in range(layers)
        )
        self.outputs = nn.LayerList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))
        self.slopes = fm.alibi_slopes(HEADS)

    def forward(self, ids, labels, attention):
        """Return each token's loss, ``[batch, tokens]``. ``attention`` takes a query, a key and a value."""
        states = self.embedding(ids)
        for project_in, project_out in zip(self.inputs, self.outputs, strict=True):
            query, key, value = project_in(states).reshape([*ids.shape, 3, HEADS, DIM]).unbind(2)
            attended = attention(query, key, value, alibi_slopes=self.slopes)
            states = states + project_out(attended.flatten(2))
        return nn.functional.cross_entropy(self.head(states), labels, reduction="none").reshape(ids.shape)


def new_model_and_optimizer():
    paddle.seed(0)  # Every rank starts from the same weights.
    model = Model()
    return model, paddle.optimizer.Adam(3e-3, parameters=model.parameters())


def packed_batch(step):
    """Return the ids, the labels and the mask, the same on every rank. Each document counts up from a random start."""
    rng = np.random.default_rng(step)
    lengths = rng.integers(20, 400, 6)
    documents = [(rng.integers(VOCABULARY) + np.arange(length)) % VOCABULARY for length in lengths]
    ids = np.concatenate(documents)
    # Labels are shifted here, because after sharding a token's successor may lie on another rank.
    labels = np.concatenate([np.append(document[1:], IGNORED) for document in documents])
    return paddle.to_tensor(ids[None]), paddle.to_tensor(labels[None]), fm.masks.causal_document(lengths)


def step_together(cp, model, optimizer, ids, labels, mask):
    """Train on one batch with all ranks, and return the loss."""
    plan = cp.plan(mask)
    ids = cp.shard(ids, plan)
    labels = cp.shard(labels, plan)
    losses = model(ids, labels, partial(cp.attention, plan=plan))
    # The all_reduce below sums the ranks' gradients, and the loss must know that.
    loss = cp.mean_loss(losses, labels != IGNORED, grad_reduction="sum")
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.clear_grad()
    return float(loss)


def step_alone(model, optimizer, ids, labels, mask):
    """Train on one batch with this rank alone, and return the loss."""
    losses = model(ids, labels, partial(fm.flashmask_attention, startend_row_indices=mask))
    loss = losses.sum() / (labels != IGNORED).astype("float32").sum()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    return float(loss)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algorithm", default="adaptive", choices=["adaptive", "ring", "allgather", "ulysses"])
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if dist.get_world_size() < 2:
        parser.error("start this with python -m paddle.distributed.launch, on two or more ranks; see --help")

    dist.init_parallel_env()
    cp = ContextParallel(algorithm=arguments.algorithm)
    model, optimizer = new_model_and_optimizer()
    lone_model, lone_optimizer = new_model_and_optimizer()
    for step in range(arguments.steps):
        ids, labels, mask = packed_batch(step)
        if cp.rank == 0 and step == 0:
            print(cp.plan(mask))
        loss = step_together(cp, model, optimizer, ids, labels, mask)
        if cp.rank == 0:
            lone_loss = step_alone(lone_model, lone_optimizer, ids, labels, mask)
            print(f"step {step:3}  loss {loss:.4f}  on one device {lone_loss:.4f}", flush=True)


if __name__ == "__main__":
    main()

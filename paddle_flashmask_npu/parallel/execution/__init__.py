"""Carrying out a plan on one rank, forward and backward.

A *Ulysses group* is ``ulysses_degree`` consecutive ranks, its *members*. Without Ulysses, each rank is its own group.
A rank's *shard* of a tensor is its own tokens, with all heads. Its *pooled* tensor is all tokens of its Ulysses group,
with only its own heads. Both are ``[batch, tokens, heads, dim]``, and in a group of one they are the same.

`ulysses` turns shards into pooled tensors and back. `executor` attends with pooled tensors, while `kv_exchange` moves
keys and values between the groups, as `rank_schedule` says. `op` puts these together.
"""

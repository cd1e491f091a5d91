"""Which rank holds each token, and which keys go where at each step. NumPy only.

A *Ulysses group* is ``ulysses_degree`` consecutive ranks that pool their tokens and split the heads among them.
Without Ulysses, each rank is a group by itself. Keys travel between groups, and "group" means only that here.
"""

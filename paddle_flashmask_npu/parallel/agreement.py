"""Making sure that all ranks are about to make the same call, so that a mistake on one is an error on all."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from .transport import Transport

Facts = dict[str, Any]
History = dict[str, set[str]]
"""By the name of the call, the facts on which ranks have agreed."""


@contextmanager
def agreed(transport: Transport, call: str, history: History) -> Iterator[Facts]:
    """Surrounds a call's checks, which fill in the facts. Ranks compare facts that ``history`` doesn't have yet."""
    facts: Facts = {"the call": call}
    try:
        yield facts
    except (TypeError, ValueError) as error:
        if transport.compares_every_call or call not in history:
            _differing_facts(transport, json.dumps({"error": str(error)}))
        raise
    text = json.dumps(facts, default=str)
    if transport.compares_every_call or text not in history.get(call, ()):
        if everyone := _differing_facts(transport, text):
            raise ValueError(_difference(everyone))
        history.setdefault(call, set()).add(text)


def _differing_facts(transport: Transport, text: str) -> list[Facts]:
    """Each rank's facts, or nothing if they are all the same."""
    own = text.encode()
    digest = int.from_bytes(hashlib.sha256(own).digest()[:7], "little")
    digests, lengths = transport.gather_integers([digest, len(own)]).T
    if (digests == digest).all():
        return []
    words = np.frombuffer(own.ljust(-(-int(lengths.max()) // 8) * 8), np.int64)
    return [json.loads(row.tobytes()) for row in transport.gather_integers(words)]


def _difference(everyone: list[Facts]) -> str:
    for rank, facts in enumerate(everyone):
        if "error" in facts:
            return f"rank {rank} refused this call: {facts['error']}"
    differences = []
    for name in everyone[0]:
        ranks_by_value = defaultdict(list)
        for rank, facts in enumerate(everyone):
            ranks_by_value[str(facts.get(name))].append(str(rank))
        if len(ranks_by_value) > 1:
            sides = (f"{value} on rank {', '.join(ranks)}" for value, ranks in ranks_by_value.items())
            differences.append(f"{name} ({'; '.join(sides)})")
            if name == "the call":
                break
    return f"ranks must make the same call, but they disagree on {' and on '.join(differences)}"

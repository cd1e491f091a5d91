"""Laying out answers that share their prompts, as a tree in depth-first order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .._core.checks import integer_list
from .documents import IGNORED_LABEL, MAX_ID
from .fields import LAYOUT_FIELDS, LOSS_MASKS, NUMBER_MARKS, Fields, as_fields, nested_shape, read_loss_mask
from .segment import Segment
from .values import Fills, fill_unlabelled, read_values, require_field

_MAX_DEPTH = 256  # Well within Python's limit on recursion.


@dataclass(frozen=True)
class Node:
    """The tokens that one prompt, or one answer, adds to the row.

    A prompt's last token predicts the first token of all that follows it. So it is left out of the prompt's node, and
    heads the node of each child. An answer's last token is only ever a label.
    """

    ids: np.ndarray  # [tokens]
    start: int  # the position of the first of them, in the sequence of any answer below
    answers: range  # the numbers of the answers that see these tokens
    labels: np.ndarray | None = None  # [tokens] for an answer, and None for a prompt

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)


def read_tree(fields: Fields) -> list[Node]:
    """Return the nodes of a sample that has ``prompt_ids``, each one before its children."""
    return _read_subtree(fields, path="", head=np.zeros(0, np.int64), start=0, first_answer=0)


def answer_nodes(nodes: list[Node]) -> list[Node]:
    """Return the tree's leaves, in the order in which the sample lists its answers."""
    return [node for node in nodes if node.labels is not None]


def read_answers(fields: Fields, token_fields: Fills, label_fields: Fills) -> Segment:
    """Lay out one copy of each prompt, and then what follows it. An answer sees its prompts and itself.

    The prompt 1 2 with the answers ``[{"prompt_ids": [3], "answer_ids": [[4, 5], [6]]}, [7]]`` gives::

        ids           1    2    3    4    3    2
        labels     -100 -100    4    5    6    7
        positions     0    1    2    3    2    1
        ends          6    5    4    4    5    6
    """
    if clashes := [name for name in LAYOUT_FIELDS if name in fields and name not in NUMBER_MARKS]:
        raise ValueError(f"a sample with prompt_ids can't also have {clashes[0]}, as the collator lays it out")
    nodes = read_tree(fields)
    answers = answer_nodes(nodes)
    lengths = [len(node.ids) for node in nodes]
    is_answer = [node.labels is not None for node in nodes]
    node_ends = np.cumsum(lengths)
    answer_ends = node_ends[is_answer]

    answer_columns = np.repeat(is_answer, lengths)
    labels = np.full(len(answer_columns), IGNORED_LABEL)
    labels[answer_columns] = _answer_labels(fields, answers)
    values = {}
    for name, fill in token_fields.items():
        values[name] = _token_values(name, _sequence_values(fields, name, fill, answers), nodes)
    for name, fill in label_fields.items():
        sequences = _sequence_values(fields, name, fill, answers)
        parts = [sequences[node.answers[0]][node.start + 1 : node.stop + 1] for node in nodes]
        values[name] = np.concatenate(parts)
        fill_unlabelled(values[name], labels, fill)

    has_one_prompt = len(nodes) == len(answers) + 1
    return Segment(
        ids=np.concatenate([node.ids for node in nodes]),
        labels=labels,
        positions=np.concatenate([np.arange(node.start, node.stop) for node in nodes])[None],
        ends=np.repeat(answer_ends[[node.answers[-1] for node in nodes]], lengths),
        values=values,
        prompt_length=answers[0].start + 1 if len(answers) == 1 else None,
        answer_bounds=tuple(node_ends.tolist()) if has_one_prompt else (),
    )


def _read_subtree(fields: Fields, path: str, head: np.ndarray, start: int, first_answer: int) -> list[Node]:
    """Return the nodes of one ``prompt_ids`` and its ``answer_ids``.

    ``path`` names them in errors, such as ``answer_ids[2].``. ``head`` holds the last token of the prompt above, if
    there is one. The first node's tokens begin at position ``start``, and its answers at number ``first_answer``.
    """
    if path.count(".") > _MAX_DEPTH:
        raise ValueError(f"answer_ids nests more than {_MAX_DEPTH} prompts; join those that have only one entry")
    if path and fields.keys() != {"prompt_ids", "answer_ids"}:
        raise ValueError(
            f"{path[:-1]} must have just prompt_ids and answer_ids, got {list(fields)}; any other field belongs to "
            "the sample itself, with one list for each answer in depth-first order"
        )
    entries = fields.get("answer_ids")
    if not _is_list(entries) or not len(fields["answer_ids"]):
        raise ValueError(f"{path}answer_ids must be a list of one or more lists of ids, got {entries!r:.60}")

    prompt = np.concatenate([head, _nonempty_ids(f"{path}prompt_ids", fields["prompt_ids"])])
    child_start = start + len(prompt) - 1
    children: list[Node] = []
    next_answer = first_answer
    for i, entry in enumerate(fields["answer_ids"]):
        name = f"{path}answer_ids[{i}]"
        if isinstance(entry, Mapping):
            children += _read_subtree(as_fields(entry), f"{name}.", prompt[-1:], child_start, next_answer)
        else:
            answer = _nonempty_ids(name, entry)
            ids = np.concatenate([prompt[-1:], answer[:-1]])
            children.append(
                Node(ids=ids, start=child_start, answers=range(next_answer, next_answer + 1), labels=answer)
            )
        next_answer = children[-1].answers.stop
    return [Node(ids=prompt[:-1], start=start, answers=range(first_answer, next_answer)), *children]


def _answer_labels(fields: Fields, answers: list[Node]) -> np.ndarray:
    """Return the answers' tokens end to end, with -100 where a loss mask holds 0."""
    labels = np.concatenate([answer.labels for answer in answers if answer.labels is not None])
    for name in LOSS_MASKS:
        if name in fields:
            lists = _list_for_each_answer(fields, name, len(answers))
            masks = [read_loss_mask(f"{name}[{i}]", lists[i], answer.ids.shape) for i, answer in enumerate(answers)]
            labels[~np.concatenate(masks)] = IGNORED_LABEL
    return labels


def _sequence_values(fields: Fields, name: str, fill: float, answers: list[Node]) -> list[np.ndarray]:
    """Return the field ``name`` for each answer's whole sequence, as ``[prompts + answer, ...]``.

    A list that covers the answer alone gets ``fill`` for its prompts.
    """
    sequences: list[np.ndarray] = []
    lists = _list_for_each_answer(fields, name, len(answers))
    for i, answer in enumerate(answers):
        sequence_length = answer.stop + 1
        given = read_values(f"{name}[{i}]", lists[i], fill, (len(answer.ids), sequence_length))
        if sequences and given.shape[1:] != sequences[0].shape[1:]:
            raise ValueError(
                f"{name}[{i}] has values of shape {list(given.shape[1:])} for each token, and {name}[0] has "
                f"{list(sequences[0].shape[1:])}; they must agree"
            )
        prompts = np.full((sequence_length - len(given), *given.shape[1:]), fill, given.dtype)
        sequences.append(np.concatenate([prompts, given]))
    return sequences


def _token_values(name: str, sequences: list[np.ndarray], nodes: list[Node]) -> np.ndarray:
    """Return ``[tokens, ...]``: each token's value, from the sequences of the answers that see it."""
    parts = []
    for node in nodes:
        first, *others = node.answers
        part = sequences[first][node.start : node.stop]
        for other in others:
            if not np.array_equal(part, sequences[other][node.start : node.stop], equal_nan=True):
                raise ValueError(
                    f"{name}[{first}] and {name}[{other}] differ on a prompt that their answers share; "
                    "it is stored once, so they must agree"
                )
        parts.append(part)
    return np.concatenate(parts)


def _list_for_each_answer(fields: Fields, name: str, answers: int) -> Sequence[object]:
    """Return the sample's field ``name``, which must hold a list for each of its ``answers``."""
    lists = require_field(fields, name)
    shape = nested_shape(lists)
    if len(shape) < 2 or shape[0] != answers:
        raise ValueError(
            f"beside answer_ids, {name} must hold one list for each of the {answers} answers, got {lists!r:.60}"
        )
    return fields[name]


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _nonempty_ids(name: str, value: object) -> np.ndarray:
    ids = integer_list(name, value, maximum=MAX_ID)
    if not ids.size:
        raise ValueError(f"{name} is empty; it needs at least one token")
    return ids

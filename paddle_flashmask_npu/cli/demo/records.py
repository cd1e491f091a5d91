"""Finding the demo's documents in JSON: one array, JSON Lines, or values that each spread over several lines."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_VALUE_START = re.compile(r"[^\s,]")


class _Record(NamedTuple):
    """A record is one JSON value of the file, which becomes one document."""

    location: str
    """Where it starts, for messages: ``"train.jsonl, line 3"``."""
    value: object


def json_documents(path: Path, text: str, fields: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    """Return the text of each record in a file's contents, and the names of the fields that held it.

    An object's ``fields`` are joined with line breaks. If none are given, one is chosen for the whole file.
    """
    records = _parse_records(path, text)
    fields = fields or _default_fields(records)
    return [_record_text(record, fields) for record in records], fields


def _parse_records(path: Path, text: str) -> list[_Record]:
    """Return the file's top-level JSON values, or the array's items if the file is one array."""
    records = list(_parse_values(path, text, 0, len(text)))
    if len(records) != 1 or not isinstance(records[0].value, list):
        return records
    # Parsing the inside of the array again finds the line of each item.
    items = _parse_values(path, text, text.index("[") + 1, text.rindex("]"))
    return [item._replace(location=f"{item.location}, item {number}") for number, item in enumerate(items, 1)]


def _parse_values(path: Path, text: str, start: int, stop: int) -> Iterator[_Record]:
    """Yield the JSON values in ``text[start:stop]``, which white space or commas separate."""
    decoder = json.JSONDecoder()
    line = 1
    lines_counted_to = 0
    while value_start := _VALUE_START.search(text, start, stop):
        line += text.count("\n", lines_counted_to, value_start.start())
        lines_counted_to = value_start.start()
        location = f"{path}, line {line}"
        try:
            value, start = decoder.raw_decode(text, value_start.start())
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: {text[error.pos : error.pos + 20]!r}"
            in_record = f", in the record that starts on line {line}" if error.lineno != line else ""
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({cause}){in_record}") from None
        except RecursionError:
            raise ValueError(f"{location}: the JSON is nested too deeply") from None
        except ValueError:
            raise ValueError(f"{location}: a JSON number has too many digits") from None
        yield _Record(location=location, value=value)


def _default_fields(records: list[_Record]) -> list[str]:
    """Return ``["text"]`` if any object has that field, or else the one field in the file that could hold text."""
    objects = [(location, value) for location, value in records if isinstance(value, dict)]
    if not objects:
        return []
    could_hold_text: dict[str, bool] = {}
    for _, fields in objects:
        for name, value in fields.items():
            could_hold_text[name] = could_hold_text.get(name, False) or isinstance(value, str | list | None)
    if "text" in could_hold_text:
        return ["text"]
    candidates = [name for name, could in could_hold_text.items() if could]
    if len(candidates) != 1:
        first_location = objects[0][0]
        raise ValueError(
            f"{first_location}: no field 'text', only {list(could_hold_text)!r:.200}. Choose one or more with --field"
        )
    return candidates


def _record_text(record: _Record, fields: Sequence[str]) -> str:
    """Return an object's ``fields`` joined with line breaks, or the text of a record that is no object."""
    location, value = record
    if not isinstance(value, dict):
        return _value_text(location, value)
    missing = [name for name in fields if name not in value]
    if missing:
        raise ValueError(f"{location}: no field {missing[0]!r}, only {list(value)}. Choose one with --field")
    return "\n".join(_value_text(f"{location}, field {name!r}", value[name]) for name in fields)


def _value_text(location: str, value: object) -> str:
    """Return the text of a string, of null, or of a list of strings or of chat messages."""
    if value is None:
        return ""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        text = part.get("content") if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(f"{location}: expected a string, or a list of strings or chat messages, got {value!r:.60}")
        texts.append(text)
    return "\n".join(texts)

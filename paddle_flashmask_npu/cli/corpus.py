"""The demo's documents: from a text, JSONL or JSON file, or from Python's own docstrings."""

import ast
import json
import re
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

MAX_FILE_BYTES = 2**27

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SPACE = re.compile(r"\s*")


def docstrings() -> list[str]:
    """The distinct docstrings of the standard library's top-level modules."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        module = ast.parse(path.read_bytes())
        methods = [node for owner in module.body if isinstance(owner, ast.ClassDef) for node in owner.body]
        for node in (module, *module.body, *methods):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.append(text)
    return list(dict.fromkeys(found))


def read_documents(
    path: Path, *, encoding: str = "utf-8", fields: Sequence[str] | None = None, paragraphs: bool = False
) -> list[str]:
    """The file's documents, stripped of outer white space. Empty ones are left out."""
    text = _decode(path, encoding)
    if fields or path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        documents = _json_documents(path, text, fields)
    else:
        documents = re.split(r"\n\s*\n" if paragraphs else "\n", text)
    return [stripped for document in documents if (stripped := document.strip())]


def _decode(path: Path, encoding: str) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, far more than the demo trains on; pass a part")
    advice = "Name its encoding, as in --encoding gbk or --encoding utf-16"
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding; try utf-8, utf-16 or gbk") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}: not valid {encoding} ({error.reason}). {advice}") from None
    # A byte-order mark may also stand inside a file, where several were joined.
    text = re.sub(r"\r\n?", "\n", text.replace("\ufeff", ""))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a NUL character, so this is not {encoding} text. {advice}-le")
    return text


def _json_documents(path: Path, text: str, fields: Sequence[str] | None) -> list[str]:
    documents = []
    for place, record in _records(path, text):
        if isinstance(record, dict):
            fields = fields or [_text_field(place, record)]
            if missing := [name for name in fields if name not in record]:
                raise ValueError(f"{place}: no field {missing[0]!r}, only {list(record)}. Choose one with --field")
            documents.append("\n".join(_text(f"{place}, field {name!r}", record[name]) for name in fields))
        else:
            documents.append(_text(place, record))
    return documents


def _records(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each JSON value with its place, however it is spread over lines. If the file is one array, its items."""
    values, decoder, line, start, end = [], json.JSONDecoder(), 1, 0, 0
    while (following := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the record that starts on line {line}" if error.lineno != line else ""
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}){begun}") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from None
        values.append((f"{path}, line {line}", value))
    if len(values) == 1 and isinstance(values[0][1], list):
        return ((f"{path}, item {number}", item) for number, item in enumerate(values[0][1], 1))
    return iter(values)


def _text_field(place: str, record: dict[str, Any]) -> str:
    candidates = (
        ["text"] if "text" in record else [name for name in record if isinstance(record[name], str | list | None)]
    )
    if len(candidates) != 1:
        raise ValueError(f"{place}: no field 'text', only {list(record)}. Choose one or more with --field")
    return candidates[0]


def _text(place: str, value: Any) -> str:
    """A string, null, or a list of strings or of chat messages, as text."""
    parts = value if isinstance(value, list) else [] if value is None else [value]
    texts = [part.get("content") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{place}: expected a string, or a list of strings or chat messages, got {value!r:.60}")
    return "\n".join(map(str, texts))

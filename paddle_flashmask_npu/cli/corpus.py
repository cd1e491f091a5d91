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
_LINE_END = re.compile(r"\r\n?|\n")
_VALUE_START = re.compile(r"[^\s,]")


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
    path: Path, encoding: str | None, fields: Sequence[str], paragraphs: bool
) -> tuple[list[str], Sequence[str]]:
    """The file's documents that aren't empty, stripped of outer white space, and the JSON fields that held them."""
    text = _decode(path, encoding)
    if fields or path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        documents, fields = _json_documents(path, text, fields)
    else:
        documents = re.split(r"\n\s*\n" if paragraphs else "\n", text)
    return [stripped for document in documents if (stripped := document.strip())], fields


def _decode(path: Path, encoding: str | None) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB, far more than the demo trains on; pass a part")
    # Three bytes hold a byte-order mark. Given more, json would also guess from NULs, which is sound only for JSON.
    encoding = encoding or json.detect_encoding(data[:3])
    try:
        text = data.decode(encoding)
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding; try utf-8, utf-16 or gbk") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        raise _encoding_error(path, before, f"not valid {encoding} ({error.reason})") from None
    if "\0" in text:
        raise _encoding_error(path, text.partition("\0")[0], f"a NUL character, so this is not {encoding} text")
    # A byte-order mark may also stand inside a file, where several were joined.
    return _LINE_END.sub("\n", text.replace("\ufeff", ""))


def _encoding_error(path: Path, before: str, cause: str) -> ValueError:
    line = len(_LINE_END.findall(before)) + 1
    return ValueError(f"{path}, line {line}: {cause}. Name its encoding, as in --encoding gbk or --encoding utf-16-le")


def _json_documents(path: Path, text: str, fields: Sequence[str]) -> tuple[list[str], Sequence[str]]:
    records = _records(path, text)
    fields = fields or _default_fields(records)
    documents = []
    for place, record in records:
        if isinstance(record, dict):
            if missing := [name for name in fields if name not in record]:
                raise ValueError(f"{place}: no field {missing[0]!r}, only {list(record)}. Choose one with --field")
            documents.append("\n".join(_text(f"{place}, field {name!r}", record[name]) for name in fields))
        else:
            documents.append(_text(place, record))
    return documents, fields


def _records(path: Path, text: str) -> list[tuple[str, Any]]:
    """Each JSON value with its place, however it is spread over lines. If the file is one array, its items."""
    values = list(_values(path, text, 0, len(text)))
    if len(values) == 1 and isinstance(values[0][1], list):
        items = _values(path, text, text.index("[") + 1, text.rindex("]"))
        return [(f"{place}, item {number}", item) for number, (place, item) in enumerate(items, 1)]
    return values


def _values(path: Path, text: str, end: int, stop: int) -> Iterator[tuple[str, Any]]:
    decoder, line, start = json.JSONDecoder(), 1, 0
    while following := _VALUE_START.search(text, end, stop):
        line, start = line + text.count("\n", start, following.start()), following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}: {text[error.pos : error.pos + 20]!r}"
            begun = f", in the record that starts on line {line}" if error.lineno != line else ""
            raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({cause}){begun}") from None
        except RecursionError:
            raise ValueError(f"{path}, line {line}: the JSON is nested too deeply") from None
        except ValueError:
            raise ValueError(f"{path}, line {line}: a JSON number has too many digits") from None
        yield f"{path}, line {line}", value


def _default_fields(records: list[tuple[str, Any]]) -> list[str]:
    """Return ``["text"]`` if any object has that field, or else the one field in the file that could hold text."""
    objects = [(place, record) for place, record in records if isinstance(record, dict)]
    if not objects:
        return []
    names = list(dict.fromkeys(name for _, record in objects for name in record))
    if "text" in names:
        return ["text"]
    candidates = {
        name for _, record in objects for name, value in record.items() if isinstance(value, str | list | None)
    }
    if len(candidates) != 1:
        raise ValueError(f"{objects[0][0]}: no field 'text', only {names!r:.200}. Choose one or more with --field")
    return list(candidates)


def _text(place: str, value: Any) -> str:
    """A string, null, or a list of strings or of chat messages, as text."""
    parts = value if isinstance(value, list) else [] if value is None else [value]
    texts = [part.get("content") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{place}: expected a string, or a list of strings or chat messages, got {value!r:.60}")
    return "\n".join(map(str, texts))

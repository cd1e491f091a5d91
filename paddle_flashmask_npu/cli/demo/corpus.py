"""The demo's documents: from a text, JSONL or JSON file, or from Python's own docstrings."""

import ast
import json
import re
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from .records import json_documents

MAX_FILE_BYTES = 2**27

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_LINE_END = re.compile(r"\r\n?|\n")


def docstrings() -> list[str]:
    """Return the distinct docstrings of the standard library's top-level modules."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        module = ast.parse(path.read_bytes())
        classes = [node for node in module.body if isinstance(node, ast.ClassDef)]
        class_members = [member for node in classes for member in node.body]
        for node in (module, *module.body, *class_members):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and (text := ast.get_docstring(node)):
                found.append(text)
    return list(dict.fromkeys(found))


def read_documents(
    path: Path, encoding: str | None, fields: Sequence[str], paragraphs: bool
) -> tuple[list[str], Sequence[str]]:
    """Return a file's documents, and the names of the JSON fields that held them.

    A document is a JSON record, a line, or with ``paragraphs`` a paragraph. Empty ones are left out, and the others
    lose their outer white space.
    """
    text = _read_text(path, encoding)
    if fields or path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text):
        documents, fields = json_documents(path, text, fields)
    else:
        documents = re.split(r"\n\s*\n" if paragraphs else "\n", text)
    return [stripped for document in documents if (stripped := document.strip())], fields


def _read_text(path: Path, encoding: str | None) -> str:
    """Return a file's text, with Unix line ends and no byte-order marks. An error names the line that is at fault."""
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
    """Return the error for a fault that follows the text ``before``."""
    line = len(_LINE_END.findall(before)) + 1
    return ValueError(f"{path}, line {line}: {cause}. Name its encoding, as in --encoding gbk or --encoding utf-16-le")

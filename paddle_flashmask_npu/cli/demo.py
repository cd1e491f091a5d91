"""``flashmask demo``: pack real text, train on it, and report what was measured."""

from functools import partial
from pathlib import Path

from .corpus import docstrings, read_documents

_FEWEST_DOCUMENTS = 4

say = partial(print, flush=True)


def run(
    file: Path | None, encoding: str | None, fields: list[str] | None, paragraphs: bool, seconds: int, tokens: int
) -> int:
    texts, used = read_documents(file, encoding, fields or (), paragraphs) if file else (docstrings(), ())
    source = file or "the docstrings of Python's standard library"
    if used and not fields:
        source = f"the field {used[0]!r} of {file} (--field chooses another)"
    if len(texts) < _FEWEST_DOCUMENTS:
        raise ValueError(
            f"the demo needs {_FEWEST_DOCUMENTS} or more documents, and found {len(texts)} in {source}. A document is "
            "a line of text, a paragraph with --paragraphs, or a JSON record"
        )
    # JSON can spell half of a surrogate pair, which has no UTF-8 form.
    documents = [text.encode(errors="replace") for text in texts]
    lengths = sorted(map(len, documents))
    say(f"Read {len(documents):,} documents from {source}.")
    median = lengths[len(lengths) // 2]
    say(f"  {sum(lengths):,} bytes: shortest {lengths[0]:,}, median {median:,}, longest {lengths[-1]:,}")

    # Paddle takes seconds to load, so a file that can't be read is reported first.
    from .experiment import train_and_report

    return 0 if train_and_report(documents, seconds, tokens) else 1

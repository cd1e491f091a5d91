"""``flashmask demo``: pack real text, train a small model on it, and report what was measured."""

from pathlib import Path

from .corpus import docstrings, read_documents

_MIN_DOCUMENTS = 4


def run(
    file: Path | None, encoding: str | None, fields: list[str] | None, paragraphs: bool, seconds: int, tokens: int
) -> int:
    """Run the demo with the command line's options. Return 0, or 1 if packed documents leaked into each other."""
    if file is None:
        texts = docstrings()
        source = "the docstrings of Python's standard library"
    else:
        texts, fields_read = read_documents(file, encoding, fields or (), paragraphs)
        source = str(file)
        if fields_read and not fields:
            source = f"the field {fields_read[0]!r} of {file} (--field chooses another)"
    if len(texts) < _MIN_DOCUMENTS:
        raise ValueError(
            f"the demo needs {_MIN_DOCUMENTS} or more documents, and found {len(texts)} in {source}. A document is "
            "a line of text, a paragraph with --paragraphs, or a JSON record"
        )

    # JSON can spell half of a surrogate pair, which has no UTF-8 form.
    documents = [text.encode(errors="replace") for text in texts]
    lengths = sorted(map(len, documents))
    median = lengths[len(lengths) // 2]
    print(f"Read {len(documents):,} documents from {source}.")
    print(f"  {sum(lengths):,} bytes: shortest {lengths[0]:,}, median {median:,}, longest {lengths[-1]:,}", flush=True)

    # Paddle takes seconds to load, so a file that can't be read is reported first.
    from .experiment import train_and_report

    return 0 if train_and_report(documents, seconds, tokens) else 1

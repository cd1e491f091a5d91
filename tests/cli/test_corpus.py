import inspect
import json
import textwrap

import pytest

from paddle_flashmask_npu.cli.demo import corpus

DOCUMENTS = ["The first.", "第二个文档", "A line separator\u2028stays inside."]
TEXT = "\n".join(DOCUMENTS) + "\n"


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(DOCUMENTS)]
JSONL = jsonl(RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, fields=(), paragraphs=False):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return corpus.read_documents(tmp_path / name, encoding, fields, paragraphs)[0]

    return read


@pytest.mark.parametrize(("name", "clean"), [("a.txt", TEXT), ("a.jsonl", JSONL), ("jsonl.txt", JSONL)])
@pytest.mark.parametrize(
    ("save", "encoding"),
    [
        (str.encode, None),
        (lambda text: text.encode("utf-8-sig"), None),
        (lambda text: text.encode("utf-16"), "utf-16"),
        (lambda text: text.encode("utf-16"), None),
        (lambda text: text.encode("utf-16-be"), "utf-16-be"),
        (lambda text: f"\ufeff{text}".encode("utf-16-be"), None),
        (lambda text: text.encode("utf-32"), "utf-32"),
        (lambda text: text.encode("gb18030"), "gb18030"),
        (lambda text: text.replace("\n", "\r\n"), None),
        (lambda text: text.replace("\n", "\r"), None),
        (lambda text: "\n" + text.replace("\n", " \n\t\n"), None),
        (lambda text: text.replace("\n", "\n\ufeff"), None),
        (str.rstrip, None),
    ],
)
def test_files_as_people_save_them(read, name, clean, save, encoding):
    assert read(name, save(clean), encoding=encoding) == DOCUMENTS


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(RECORDS, indent=2),
        json.dumps(DOCUMENTS),
        "".join(json.dumps(record, indent=2) for record in RECORDS),
        jsonl(DOCUMENTS),
        JSONL.replace("}\n", "},\n"),
        jsonl({"id": 1, "content": text} for text in DOCUMENTS),
        jsonl({"messages": [{"role": "user", "content": text}]} for text in DOCUMENTS),
        JSONL + jsonl([{"text": None}, {"text": " "}]),
    ],
)
def test_shapes_of_json(read, content):
    assert read("a.JSON", content) == DOCUMENTS


def test_chosen_fields_are_joined(read):
    assert read("a", jsonl([{"tgt": "b", "src": "a", "text": "c"}]), fields=["src", "tgt"]) == ["a\nb"]


def test_paragraphs(read):
    assert read("a.txt", "[1] a\r\nb\r\n \r\n\r\nc", paragraphs=True) == ["[1] a\nb", "c"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (JSONL.encode("gb18030"), {}, "line 2: not valid utf-8.*--encoding gbk"),
        (JSONL.replace("\n", "\r").encode("gb18030"), {}, "line 2: not valid utf-8"),
        (JSONL.encode("utf-16"), {"encoding": "utf-8"}, "line 1: not valid utf-8.*--encoding utf-16"),
        ('"上上"\n"a"'.encode("utf-16")[:-1], {}, r"line 2: not valid utf-16 \(truncated"),
        ('"a"'.encode("utf-16-le"), {"encoding": "utf-8"}, "line 1: a NUL character.*utf-16-le"),
        ("一二\n三\n".encode("utf-16-le"), {}, "line 1: not valid utf-8.*utf-16-le"),
        ("\0hello\nworld\n!", {}, "line 1: a NUL character"),
        (JSONL + "1" * 5000, {}, "line 4: a JSON number has too many digits"),
        (JSONL, {"encoding": "ansi2"}, "ansi2 is not a text encoding"),
        (JSONL + "\n{'text': 1}", {}, "line 5: not valid JSON"),
        ('{"text": "a"\n{"text": "b"}', {}, "line 2: not valid JSON.*starts on line 1"),
        ("```json\n" + JSONL, {}, "line 1: not valid JSON.*```json"),
        ("[" * 100_000, {}, "line 1: the JSON is nested too deeply"),
        (JSONL + '{"body": "x"}', {}, r"line 4: no field 'text', only \['body'\]"),
        ('{"id": "x"}\n' + JSONL, {}, r"line 1: no field 'text', only \['id'\]"),
        ('{"id": "x"}\n{"id": "y", "body": "z"}', {}, r"line 1: no field 'text', only \['id', 'body'\]"),
        ('{"id": "x", "body": 1}\n{"id": "y", "body": "z"}', {}, r"line 1: no field 'text', only \['id', 'body'\]"),
        (JSONL.encode("utf-32"), {}, "line 1: a NUL character.*--encoding"),
        (f"\ufeff{JSONL}".encode("utf-32-be"), {}, "line 1: not valid utf-8.*--encoding"),
        ('{"src": "a", "tgt": "b"}', {}, r"line 1: no field 'text', only \['src', 'tgt'\].*--field"),
        ('[{"text": "a"},\n{"text": 5}]', {}, "line 2, item 2, field 'text': expected a string.*got 5"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_doubtful_file_names_the_line_and_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read("a.jsonl", content, **options)


def test_a_huge_file_is_refused(read, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_FILE_BYTES", 2**20)
    with pytest.raises(ValueError, match="over 1 MiB"):
        read("a.txt", "a" * (2**20 + 1))


@pytest.mark.slow
def test_docstrings_come_from_modules_classes_functions_and_methods():
    found = corpus.docstrings()
    assert len(found) == len(set(found)) > 1000
    for owner in (textwrap, textwrap.TextWrapper, textwrap.wrap, textwrap.TextWrapper.fill):
        assert inspect.getdoc(owner) in found

"""Text from folders, patterns and tables, and its tokenizers."""

import bz2
import gzip
import json
import lzma

import duckdb
import numpy as np
import pytest

from srwm_smt import InputError
from srwm_smt.data import text_files, tokenizers
from tests.helpers import write_files
from tests.tasks.helpers import splits

DOCUMENTS = ['A "cat" sat.\nIt purred.', "Un café, s’il vous plaît.", "早上下了雪。"]
RECORDS = "".join(json.dumps({"id": i, "text": x}) + "\n" for i, x in enumerate(DOCUMENTS)).encode()
TEXTS = {f"books/{i}.txt": x.encode() for i, x in enumerate(DOCUMENTS)}


def documents(path, **options):
    found = text_files.decode(text_files.read_tokens(path, "utf-8", **options)[1:])
    return found.split(f"\n{text_files.MARKER}\n")


@pytest.mark.parametrize(
    ("path", "files"),
    [
        ("books", TEXTS | {"books/.DS_Store": b"\0"}),
        ("**/*.txt", TEXTS | {"books/cover.png": b"\0"}),
        ("a.jsonl", {"a.jsonl": b"\xef\xbb\xbf" + RECORDS.replace(b"\n", b"\r\n\r\n")}),
        ("a.jsonl.gz", {"a.jsonl.gz": gzip.compress(RECORDS)}),
        ("a.JSONL.xz", {"a.JSONL.xz": lzma.compress(RECORDS)}),
        ("a.bz2", {"a.bz2": bz2.compress(text_files.MARKER.join(DOCUMENTS).encode())}),
    ],
)
def test_each_form_gives_the_same_documents(path, files, tmp_path):
    assert documents(write_files(tmp_path, files) / path) == DOCUMENTS


@pytest.mark.parametrize("name", ["a.parquet", "a.csv"])
def test_a_column_of_a_table_is_chosen_by_name(name, tmp_path):
    duckdb.execute(f"COPY (SELECT 'x' title, unnest(?) body) TO '{tmp_path / name}'", [DOCUMENTS])
    assert documents(tmp_path / name, feature="body") == DOCUMENTS
    with pytest.raises(InputError, match=r"task\.feature must be one of \['title', 'body'\]"):
        documents(tmp_path / name, feature="text")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", RECORDS + b'{"text": "cut', r"a\.jsonl cannot be read as a table"),
        ("a.txt.gz", gzip.compress(b"word " * 9999, mtime=0)[:-20], r"a\.txt\.gz cannot be read"),
    ],
)
def test_a_truncated_file_is_refused(name, content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        documents(write_files(tmp_path, {name: content}) / name)


@pytest.mark.parametrize("name", ["chars", "bpe:300"])
def test_a_learned_tokenizer_loses_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "_PIECE_BYTES", 16)  # So that pieces end inside characters.
    whole = text_files.MARKER.join([*DOCUMENTS, "雪" * 9] * 99)
    parts = splits("text", write_files(tmp_path, {"a": whole.encode()}) / "a", encoding="utf-8")
    coder = tokenizers.Tokenizer(tokenizers.named(name, lambda: parts).json)
    assert coder.vocabulary == (300 if "bpe" in name else len(set("".join(DOCUMENTS))) + 2)
    stream = coder.stream("valid", parts["valid"])
    assert len(stream) < len(parts["valid"])
    ids = np.append(stream.inputs, stream.targets[-1])
    assert text_files.decode(parts["valid"].inputs).startswith(coder.decode(ids))
    assert len(coder.decode(ids)) >= len(text_files.decode(parts["valid"].inputs)) - 1
    assert coder.decode(coder.encode("A cat")[1:]) == "A cat"
    assert not any(map(coder.loses_text, parts.values()))
    lowering = json.loads(coder.json) | {"normalizer": {"type": "Lowercase"}}
    assert tokenizers.Tokenizer(json.dumps(lowering)).loses_text(parts["train"])


def test_pairs_are_learned_from_the_training_text_alone(tmp_path):
    write_files(tmp_path, {"train": b"abab " * 200, "test": b"xyxy " * 200})
    parts = splits("text", tmp_path / "train", tmp_path / "test")
    coder = tokenizers.named("bpe:300", lambda: parts)
    assert [len(coder.encode(x)) - 1 for x in ("abab", "xyxy")] == [1, 4]


@pytest.mark.parametrize("name", ["bpe", "bpe:9", "missing.json"])
def test_a_bad_tokenizer_is_refused(name):
    with pytest.raises(InputError, match=r"task\.tokenizer"):
        tokenizers.named(name, dict)

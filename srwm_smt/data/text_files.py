"""Reads text files and tables of documents as one stream of UTF-8 bytes."""

import io
import re
import statistics
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np

from srwm_smt.data import files, tables
from srwm_smt.data.folders import cached
from srwm_smt.errors import InputError

SEPARATOR = 0xFF
"""The token before each document. UTF-8 never uses this byte, so the vocabulary stays 256."""

MARKER = "<|endoftext|>"
"""What separates documents in a file."""

_BLOCK_SIZE = 1 << 20
_DOCUMENTS_AT_ONCE = 256


def encode(text: str) -> np.ndarray:
    """The tokens of a prompt, [T] int32: a separator, then its UTF-8 bytes."""
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
    documents = re.split(rf"\s*{re.escape(MARKER)}\s*", text)
    stream = b"".join(bytes([SEPARATOR]) + part.encode(errors="replace") for part in documents)
    return np.frombuffer(stream, np.uint8).astype(np.int32)


def decode(tokens: np.ndarray) -> str:
    """The text of `tokens` [T], with the marker on a line of its own for each separator."""
    documents = np.asarray(tokens, np.uint8).tobytes().split(bytes([SEPARATOR]))
    return f"\n{MARKER}\n".join(document.decode(errors="replace") for document in documents)


def read_tokens(path: Path, encoding: str = "", feature: str = "") -> np.ndarray:
    """Returns the `files.matching` as memory-mapped [N] uint8, a separator before each document.

    Line endings become "\\n" and accents are composed (NFC). Byte-order marks, and white space
    around a document, are dropped. An empty `encoding` is detected. Either way it is printed.
    Each row of a table is a document, in the column `feature`.
    """
    found = files.matching(path)
    try:
        return _tokens(path, found, encoding, feature)
    except files.NotText as error:
        texts = [x.suffix for x in found if _is_text(x)]
        if not path.is_dir() or not any(texts):
            raise
        pattern = path / "**" / f"*{statistics.mode(filter(None, texts))}"
        raise InputError(
            f"{str(error).partition(files.ADVICE)[0]}If the folder holds other files than your "
            f"text, name that by a pattern, as in task.path='{pattern}'."
        ) from None


def _is_text(path: Path) -> bool:
    with path.open("rb") as file:
        return b"\0" not in file.read(1024)


def _tokens(path: Path, found: list[Path], encoding: str, feature: str) -> np.ndarray:
    known = encoding or detect_encoding(path)
    print(f"Reading {path} as {known}.", file=sys.stderr)

    def write(destination: Path) -> None:
        with destination.open("wb") as out:
            for file in found:
                # Detection reads all of a plain ASCII file, so a single one is spared a second.
                _copy_file(file, known if len(found) == 1 else encoding, feature, out)
        if not destination.stat().st_size:
            raise InputError(f"{path} holds no text.")

    return np.memmap(cached(found, f"text-3-{encoding}-{feature}", write), np.uint8, mode="r")


def detect_encoding(path: Path) -> str:
    """The codecs that chardet finds for the `files.matching`. It is cached with the tokens."""

    def of(file: Path) -> str:
        return "utf-8" if files.kind(file) in tables.PARQUET else files.detect_encoding(file)

    def write(out: Path) -> None:
        out.write_text(", ".join(sorted(set(map(of, found)))))

    found = files.matching(path)
    return cached(found, "encoding-2", write).read_text()


def write_documents(documents: Iterable[str], path: Path) -> None:
    """Writes the tokens that `read_tokens` would give for a file of these `documents`."""
    with path.open("wb") as out:
        for document in documents:
            _copy_documents(io.StringIO(document, newline=None), out)


def _copy_file(path: Path, encoding: str, feature: str, out: IO[bytes]) -> None:
    if files.kind(path) in (tables.SUFFIXES if feature else (*tables.JSON, *tables.PARQUET)):
        for document in _documents(path, encoding, feature):
            _copy_documents(io.StringIO(document.replace("\0", ""), newline=None), out)
    else:
        with files.open_text(path, encoding) as text:
            _copy_documents(text, out)


def _documents(path: Path, encoding: str, feature: str) -> Iterator[str]:
    """With no `feature`, those in the only column of text, or else in the one called "text"."""
    with tables.opened(path, encoding, is_measured=False) as table:
        texts = [name for name, kind in table.types.items() if kind == "VARCHAR"]
        feature = feature or (texts[0] if len(texts) == 1 else "text")
        if feature not in texts:
            raise InputError(
                f"{path} has no field {feature!r} that is text in every row. task.feature must be "
                f"one of {texts}."
            )
        column = table.column(feature, "task.feature")
        query = f"SELECT {column} FROM source WHERE {column} IS NOT NULL"
        if absent := table.one(f"SELECT count(*) - count({column}) FROM source")[0]:
            print(f"Skipped {absent} rows of {path} that have no {feature!r}.", file=sys.stderr)
        yield from (text for block in table.blocks(query, _DOCUMENTS_AT_ONCE) for (text,) in block)


def _copy_documents(text: IO[str], out: IO[bytes]) -> None:
    """Streams `text` to `out`, a block at a time."""
    in_document = False
    pending = ""  # White space, or the start of a marker, whose meaning depends on what follows.
    while True:
        block = text.read(_BLOCK_SIZE)
        if "\0" in block:
            raise UnicodeError("it holds a NUL character")
        joined = unicodedata.normalize("NFC", pending + block.replace("\ufeff", ""))
        *finished, tail = joined.split(MARKER)
        settled = (tail[: 1 - len(MARKER)] if block else tail).rstrip()
        pending = tail[len(settled) :]
        for i, part in enumerate([*map(str.rstrip, finished), settled]):
            in_document = in_document and i == 0
            if not in_document and (part := part.lstrip()):
                out.write(bytes([SEPARATOR]))
                in_document = True
            out.write(part.encode())
        if not block:
            return

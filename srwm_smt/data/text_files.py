"""Reads a text file in any encoding as one stream of UTF-8 bytes."""

import io
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import chardet
import numpy as np

from srwm_smt.data.folders import cached, check_is_file
from srwm_smt.errors import InputError

SEPARATOR = 0xFF
"""The token before each document. UTF-8 never uses this byte, so the vocabulary stays 256."""

MARKER = "<|endoftext|>"
"""What separates documents in a file."""

_BLOCK_SIZE = 1 << 20
# Books score over 0.25, and wrong guesses on short texts under 0.045.
_LEAST_CONFIDENCE = 0.045
_ADVICE = "It may be damaged or compressed. If not, name its encoding with --config.task.encoding."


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


def read_tokens(path: Path, encoding: str = "") -> np.ndarray:
    """Returns the file as a memory-mapped [N] uint8 array, a separator before each document.

    Line endings become "\\n" and accents are composed (NFC). Byte-order marks, and white space
    around a document, are dropped. An empty `encoding` is detected. Either way it is printed.
    """
    check_is_file(path)
    encoding = encoding or detect_encoding(path)
    print(f"Reading {path} as {encoding}.", file=sys.stderr)
    tokens = cached([path], f"text-2-{encoding}", lambda out: _convert(path, out, encoding))
    return np.memmap(tokens, np.uint8, mode="r")


def detect_encoding(path: Path) -> str:
    """The name of the codec that chardet finds for a file. It is cached with the tokens."""
    check_is_file(path)
    return cached([path], "encoding-1", lambda out: out.write_text(_chardet(path))).read_text()


def write_documents(documents: Iterable[str], path: Path) -> None:
    """Writes the tokens that `read_tokens` would give for a file of these `documents`."""
    with path.open("wb") as out:
        for document in documents:
            _copy_documents(io.StringIO(document, newline=None), out)


def _chardet(path: Path) -> str:
    def is_plain(block: bytes) -> bool:  # UTF-16 and ISO-2022 may use only bytes below 128.
        return block.isascii() and b"\0" not in block and b"\x1b$" not in block

    # chardet scores only the start of its input, so a long English preface would decide for it.
    with path.open("rb") as file:
        blocks = itertools.dropwhile(is_plain, iter(lambda: file.read(1024), b""))
        sample = b"".join(itertools.islice(blocks, 8))
    # Supersets, since the rest of the file may hold other letters. ISO-8859-15 is often picked for
    # a sample of Windows-1252, and would turn later quotation marks into control characters.
    found = chardet.detect(
        sample,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["iso8859-15"],
        no_match_encoding=None,
    )
    if not found["encoding"] or found["confidence"] < _LEAST_CONFIDENCE:
        raise InputError(f"{path} is not recognisable text in any encoding. {_ADVICE}")
    return found["encoding"]


def _convert(source: Path, destination: Path, encoding: str) -> None:
    try:
        with source.open(encoding=encoding) as text, destination.open("wb") as out:
            _copy_documents(text, out)
    except LookupError:
        raise InputError(f"Unknown text encoding {encoding!r} in task.encoding.") from None
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise InputError(f"{source} is not {encoding} text: {reason}. {_ADVICE}") from None
    if not destination.stat().st_size:
        raise InputError(f"{source} holds no text.")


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

"""Reads a text file, however it was saved, as one stream of UTF-8 bytes."""

import codecs
import io
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from srwm_smt.data.folders import decoded_path, written_aside
from srwm_smt.errors import InputError

SEPARATOR = 0xFF
"""The token before each document. UTF-8 never uses this byte, so the vocabulary stays 256."""

MARKER = "<|endoftext|>"
"""What separates documents in a file."""

_BLOCK_SIZE = 1 << 20
_LEGACY_ENCODING = "cp1252"
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def encode(text: str) -> np.ndarray:
    """The tokens of a prompt, [T] int32: a separator, then its UTF-8 bytes."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    documents = re.split(rf"\s*{re.escape(MARKER)}\s*", text)
    stream = b"".join(bytes([SEPARATOR]) + part.encode(errors="replace") for part in documents)
    return np.frombuffer(stream, np.uint8).astype(np.int32)


def decode(tokens: np.ndarray) -> str:
    """The text of `tokens` [T], with the marker on a line of its own for each separator."""
    documents = np.asarray(tokens, np.uint8).tobytes().split(bytes([SEPARATOR]))
    return f"\n{MARKER}\n".join(document.decode(errors="replace") for document in documents)


def read_tokens(path: Path, encoding: str = "") -> np.ndarray:
    """Returns the file as a memory-mapped [N] uint8 array, a separator before each document.

    Line endings become "\\n"; byte-order marks, and white space around a document, are dropped.
    An empty `encoding` means UTF-8, UTF-16 or UTF-32, else Windows-1252 with a warning.
    """
    if not path.is_file():
        problem = "is a folder, not a text file" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}.")
    cached = decoded_path([path], f"text-1-{encoding}")
    if not cached.exists():
        with written_aside(cached) as partial:
            _convert(path, partial, encoding)
    return np.memmap(cached, np.uint8, mode="r")


def write_documents(documents: Iterable[str], path: Path) -> None:
    """Writes the tokens that `read_tokens` would give for a file of these `documents`."""
    with path.open("wb") as out:
        for document in documents:
            _copy_documents(io.StringIO(document, newline=None), out)


def _convert(source: Path, destination: Path, named: str) -> None:
    encoding = named or _detect_encoding(source)
    try:
        with source.open(encoding=encoding) as text, destination.open("wb") as out:
            _copy_documents(text, out)
    except LookupError:
        raise InputError(f"Unknown text encoding {encoding!r}.") from None
    except UnicodeError as error:
        raise InputError(
            f"{source} is not {encoding} text: {getattr(error, 'reason', error)}. It may be "
            "damaged or compressed. If it has another encoding, name it with "
            "--config.task.encoding."
        ) from None
    if not destination.stat().st_size:
        raise InputError(f"{source} holds no text.")
    if encoding == _LEGACY_ENCODING and not named:
        warnings.warn(
            f"{source} is not UTF-8, so it was read as Windows-1252. If that is wrong, "
            "name its encoding with --config.task.encoding.",
            stacklevel=2,
        )


def _detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        block = file.read(_BLOCK_SIZE)
        for marks, encoding in _BYTE_ORDER_MARKS:
            if block.startswith(marks):
                return encoding
        # With no mark, UTF-16 shows as zeros in the high byte of each Latin letter.
        even, odd = block[::2].count(0), block[1::2].count(0)
        if max(even, odd) > 10 * min(even, odd) + len(block) / 4:
            return "utf-16-be" if even > odd else "utf-16-le"
        while block and block.isascii():
            block = file.read(_BLOCK_SIZE)
        # The first letter beyond ASCII decides, so that one damaged byte later in a UTF-8 file
        # is an error and does not garble all the rest.
        letter = (block + file.read(3)).lstrip(bytes(range(128)))[:4]
    return _LEGACY_ENCODING if letter.decode(errors="replace")[:1] == "\ufffd" else "utf-8"


def _copy_documents(text: IO[str], out: IO[bytes]) -> None:
    """Streams `text` to `out`, a block at a time."""
    in_document = False
    pending = ""  # White space, or the start of a marker, whose meaning depends on what follows.
    while True:
        block = text.read(_BLOCK_SIZE)
        if "\0" in block:
            raise UnicodeError("it holds a NUL character")
        *finished, tail = (pending + block.replace("\ufeff", "")).split(MARKER)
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

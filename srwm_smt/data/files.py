"""A user's files: which a path names, their text, and a digest of their content."""

import contextlib
import glob
import hashlib
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from srwm_smt.data import archives
from srwm_smt.data.folders import cached
from srwm_smt.errors import InputError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
ADVICE = "It may be damaged. If not, set task.encoding, or for features data.encoding."


class NotText(InputError):
    """A file that does not decode."""


def matching(path: Path) -> list[Path]:
    """The file at `path`, or in order those in that folder or those that match that pattern.

    A run's folder among them is left out.
    """
    found = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = [file for x in found for file in (archives.walk(x) if x.is_dir() else [x])]
    folders = {x for file in files for x in file.parents} - {path, *path.parents}
    runs = {x for x in folders if (x / "config.json").is_file() and (x / "checkpoints").is_dir()}
    files = [file for file in files if runs.isdisjoint(file.parents)]
    if not files:
        raise InputError(f"{path} {'holds no files' if path.is_dir() else 'does not exist'}.")
    return list(dict.fromkeys(files))


def kind(path: Path) -> str:
    """The suffix that names a file's format: ".csv" for data.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path).suffix.lower()


def digest(files: Sequence[Path], root: Path) -> str:
    """Of the content of `files`, and of their names below `root`. It is cached."""

    def write(out: Path) -> None:
        total = hashlib.sha256()
        for file in files:
            with archives.reading(file), file.open("rb") as content:
                total.update(hashlib.file_digest(content, "sha256").digest())
            total.update(ascii(file.parts[len(root.parts) :]).encode())
        out.write_text(total.hexdigest())

    return cached(files, f"digest-1-{root}", write).read_text()


@contextlib.contextmanager
def open_text(path: Path, encoding: str = "") -> Iterator[IO[str]]:
    """Decompresses and decodes, with "\\n" for line endings. An empty `encoding` is detected."""
    encoding = encoding or detect_encoding(path)
    try:
        "".encode(encoding)
    except LookupError:
        raise InputError(f"Unknown text encoding {encoding!r}.") from None
    with _unpacked(path) as content:
        try:
            yield io.TextIOWrapper(content, encoding)
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise NotText(f"{path} is not {encoding} text: {reason}. {ADVICE}") from None


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    with archives.reading(path), xopen(path, "rb", threads=0) as content:
        yield content


def detect_encoding(path: Path, is_measured: bool = False) -> str:
    """The name of the codec that chardet finds for prose, or for a table that `is_measured`."""

    def is_plain(part: bytes) -> bool:  # UTF-16 and ISO-2022 may use only bytes below 128.
        return part.isascii() and b"\0" not in part and b"\x1b$" not in part

    # chardet scores the language at the start of its input, so it gets what is not plain ASCII:
    # neither a long English preface nor a table's digits may decide for it.
    with _unpacked(path) as file:
        blocks = itertools.dropwhile(is_plain, iter(lambda: file.read(1024), b""))
        sample = b"".join(itertools.islice(blocks, 8))
    if is_measured:
        sample = b"".join(x for x in re.findall(rb"[^\s,;]*[\s,;]*", sample) if not is_plain(x))
    # Supersets, since the rest of the file may hold other letters. ISO-8859-15 is often picked for
    # a sample of Windows-1252, and would turn later quotation marks into control characters.
    found = chardet.detect(
        sample,
        encoding_era=chardet.EncodingEra.MODERN_WEB if is_measured else chardet.EncodingEra.ALL,
        prefer_superset=True,
        compat_names=False,
        exclude_encodings=["iso8859-15"],
    )
    if not found["encoding"]:
        raise NotText(f"{path} is not text. {ADVICE}")
    return found["encoding"]

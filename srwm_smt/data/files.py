"""A user's files: which a path names, their text, and a digest of their content."""

import contextlib
import glob
import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import chardet
from xopen import xopen

from srwm_smt.data import archives
from srwm_smt.data.folders import cached
from srwm_smt.errors import InputError

_COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
# Books score over 0.25, and wrong guesses on short texts under 0.045.
_LEAST_CONFIDENCE = 0.045
_ADVICE = "It may be damaged or an archive. If not, name its encoding with --config.task.encoding."


def matching(path: Path) -> list[Path]:
    """The file at `path`, or in order those in that folder or those that match that pattern."""
    found = [path] if path.exists() else map(Path, sorted(glob.glob(str(path), recursive=True)))
    files = [file for x in found for file in (archives.walk(x) if x.is_dir() else [x])]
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
        raise InputError(f"Unknown text encoding {encoding!r} in task.encoding.") from None
    with _unpacked(path) as content:
        try:
            yield io.TextIOWrapper(content, encoding)
        except UnicodeError as error:
            reason = getattr(error, "reason", error)
            raise InputError(f"{path} is not {encoding} text: {reason}. {_ADVICE}") from None


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    with archives.reading(path), xopen(path, "rb", threads=0) as content:
        yield content


def detect_encoding(path: Path) -> str:
    """The name of the codec that chardet finds for a file."""

    def is_plain(block: bytes) -> bool:  # UTF-16 and ISO-2022 may use only bytes below 128.
        return block.isascii() and b"\0" not in block and b"\x1b$" not in block

    # chardet scores only the start of its input, so a long English preface would decide for it.
    with _unpacked(path) as file:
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

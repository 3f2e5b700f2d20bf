"""One interface to the files in a folder and in a zip, tar or 7z archive.

Not fsspec or pooch: neither limits what an archive unpacks to, and pooch writes its names to disk.
"""

import contextlib
import errno
import functools
import itertools
import os
import re
import shutil
import tarfile
import tempfile
import types
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from srwm_smt.errors import InputError, summary

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_7Z = b"7z\xbc\xaf\x27\x1c"

# Past these limits, unpacking would fill the memory or the disk. Images hardly compress.
LARGEST_FILE = 1 << 30
MOST_FILES = 5_000_000
MOST_GROWTH = 200


class File(NamedTuple):
    """`path` is relative to the folder or archive, and `where` names the file in a message."""

    path: PurePosixPath
    where: str
    read: Callable[[], bytes]


def is_full(error: Exception) -> bool:
    """Whether a disk took no more."""
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG)


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    """Turns a failure to read into an error that names `where`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each format and each codec raises its own kinds.
        if is_full(error):
            raise
        raise InputError(
            f"{where} cannot be read ({summary(error)}). It may be cut short, damaged or "
            "another kind of file: fetch it again."
        ) from None


class _Limits:
    """Refuses an archive by the sizes that it declares, before their content is unpacked."""

    def __init__(self, source: Path) -> None:
        self._source, self._files, self._bytes = source, 0, 0
        self._most = max(LARGEST_FILE, MOST_GROWTH * source.stat().st_size)

    def add(self, name: str, size: int) -> None:
        self._files, self._bytes = self._files + 1, self._bytes + size
        if size > LARGEST_FILE:
            self._refuse(f"a file of more than {LARGEST_FILE:,} bytes, {name}")
        if self._files > MOST_FILES:
            self._refuse(f"more than {MOST_FILES:,} files")
        if self._bytes > self._most:
            self._refuse(f"more than {MOST_GROWTH} times its size")

    def _refuse(self, excess: str) -> None:
        raise InputError(
            f"{self._source} unpacks to {excess}. If you trust it, unpack it yourself."
        )


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files under `folder` in order, following links and skipping hidden files."""
    if folder.resolve() in above:  # A link to a folder that holds it.
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not _is_clutter(entry.name):
            path = Path(entry)
            yield from walk(path, (*above, folder.resolve())) if entry.is_dir() else [path]


@contextlib.contextmanager
def open_files(source: Path, pattern: str = "*") -> Iterator[list[File]]:
    """The files in `source`, sorted, without hidden files and those that file managers add.

    With a `pattern`, only those whose path ends in a match of it.
    """

    def is_wanted(name: str) -> bool:
        return _path(name).match(pattern) and not any(map(_is_clutter, _path(name).parts))

    if not source.exists():
        raise InputError(f"{source} does not exist.")
    with contextlib.ExitStack() as stack:
        with reading(source):
            readers = _readers(source, is_wanted, stack)
        files = []
        for name, reader in readers.items():
            if is_wanted(name):
                path = _path(name)
                where = str(source / name) if source.is_dir() else f"{path} in {source}"
                files.append(File(path, where, reading(where)(reader)))
        yield sorted(files, key=lambda file: file.path.parts)


def _path(name: str) -> PurePosixPath:
    """Nothing is unpacked to its path, so a leading ../ or / means nothing."""
    return PurePosixPath(re.sub(r"^(\.{0,2}/)+", "", name.replace("\\", "/")))


def _readers(
    source: Path, is_wanted: Callable[[str], bool], stack: contextlib.ExitStack
) -> dict[str, Callable[[], bytes]]:
    if source.is_dir():
        return {str(path.relative_to(source)): path.read_bytes for path in walk(source)}
    with source.open("rb") as file:
        start, suffix = file.read(len(_7Z)), source.suffix.lower()
    limits = _Limits(source)
    if start.startswith(b"PK") or (suffix == ".zip" and start != _7Z):
        archive = stack.enter_context(zipfile.ZipFile(source))
        for info in archive.infolist():
            limits.add(info.filename, info.file_size)
        names = [name for name in archive.namelist() if not name.endswith(("/", "\\"))]
        return {name: functools.partial(_unzip, archive, name) for name in names}

    # tar and 7z have no random access, so their files are unpacked into one temporary file.
    scratch = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def read(start: int, size: int) -> bytes:
        scratch.seek(start)
        return scratch.read(size)

    unpack = _unpack_7z if start == _7Z or suffix == ".7z" else _unpack_tar
    starts = unpack(source, is_wanted, limits, scratch)
    bounds = itertools.pairwise([*(at for _, at in starts), scratch.tell()])
    return {
        name: functools.partial(read, at, end - at)
        for (name, _), (at, end) in zip(starts, bounds, strict=True)
    }


def _unpack_tar(
    source: Path, is_wanted: Callable[[str], bool], limits: _Limits, scratch: IO[bytes]
) -> list[tuple[str, int]]:
    """Appends the files to `scratch`, and returns each one's name and start."""
    starts, links = list[tuple[str, int]](), []

    def copy(member: tarfile.TarInfo) -> None:
        if is_wanted(member.name) and (content := tar.extractfile(member)):
            starts.append((member.name, scratch.tell()))
            shutil.copyfileobj(content, scratch)

    with tarfile.open(source) as tar:
        for member in tar:
            limits.add(member.name, member.size)
            if member.islnk() or member.issym():
                links.append(member)
            elif member.isfile():
                copy(member)
        # The checksum of the compressed stream comes last.
        while tar.fileobj and (rest := tar.fileobj.read(1 << 20)):
            limits.add("its padding", len(rest))
        for link in links:
            start = scratch.tell()
            try:
                copy(link)
            except KeyError:  # It leads out of the archive, so it reads as an empty file.
                starts.append((link.name, start))
            limits.add(link.name, scratch.tell() - start)
    return starts


def _unpack_7z(
    source: Path, is_wanted: Callable[[str], bool], limits: _Limits, scratch: IO[bytes]
) -> list[tuple[str, int]]:
    """As `_unpack_tar`."""
    try:
        import py7zr
    except ImportError:
        raise InputError(
            f"{source} is a 7z archive, which needs `pip install py7zr`. Or unpack it yourself."
        ) from None
    starts = []

    def create(name: str) -> Any:
        starts.append((name, scratch.tell()))
        return types.SimpleNamespace(write=scratch.write, seek=lambda *_: 0, close=lambda: None)

    factory: Any = types.SimpleNamespace(create=create)
    try:
        # Given an open file, it unpacks one member after the other, on one thread.
        with source.open("rb") as file, py7zr.SevenZipFile(file) as archive:
            if archive.needs_password():
                raise py7zr.PasswordRequired(None, "")
            members = archive.list()
            for member in members:
                limits.add(member.filename, member.uncompressed)
            names = [x.filename for x in members if x.is_file and is_wanted(x.filename)]
            archive.extract(targets=names, factory=factory)
    except py7zr.PasswordRequired:
        raise InputError(f"{source} has a password. Unpack it yourself.") from None
    return starts


def _unzip(archive: zipfile.ZipFile, name: str) -> bytes:
    with archive.open(name) as file:  # With no size, a read unpacks past the declared one.
        return file.read(archive.getinfo(name).file_size + 1)

"""Where data sets are read from, and where decoded arrays are kept."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from srwm_smt.data.archives import is_full, walk
from srwm_smt.errors import InputError


def cache_dir() -> Path:
    """The user's cache folder for this library."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "srwm_smt"


def data_dir(given: str | os.PathLike[str] | None = None, fallback: str = "") -> Path:
    """`given`, else `SRWM_SMT_DATA_DIR`, else `fallback`, else the cache. It may be read-only."""
    folder = given or os.environ.get("SRWM_SMT_DATA_DIR") or fallback or cache_dir()
    return Path(folder).expanduser().resolve()


def check_is_file(path: Path) -> None:
    """Raises an error that says what is at `path` instead."""
    if not path.is_file():
        raise InputError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}.")


def cached(sources: Sequence[Path], recipe: str, write: Callable[[Path], object]) -> Path:
    """The cache's file or folder for `sources` as decoded by `recipe`.

    It calls `write` with a path to fill, unless the same sources and recipe are cached already.
    """
    digest = hashlib.sha256(ascii(recipe).encode())
    for source in map(Path.resolve, sources):
        for file in walk(source) if source.is_dir() else [source]:
            stat = file.stat() if file.exists() else file.lstat()
            digest.update(ascii((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
    path = cache_dir() / "decoded" / digest.hexdigest()[:24]
    if not path.exists():
        with _in_cache(), written_aside(path) as partial:
            write(partial)
    return path


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder in the cache: the system's own is often small, or in memory."""
    with _in_cache():
        cache_dir().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_dir()) as folder:
            yield Path(folder)


@contextlib.contextmanager
def _in_cache() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full(error):
            raise
        raise OSError(
            f"The cache, {cache_dir()}, could not be written: {error.strerror}. Free some space, "
            "or set XDG_CACHE_HOME to a folder on another disk."
        ) from None


@contextlib.contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a new file or folder, and renames it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        yield Path(scratch) / path.name
        try:
            os.replace(Path(scratch) / path.name, path)
        except OSError:
            if not path.exists():  # Else another process has just written the same.
                raise

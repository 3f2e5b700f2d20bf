"""Where data sets are read from, and where decoded arrays are kept."""

import hashlib
import os
from pathlib import Path


def cache_dir() -> Path:
    """The user's cache folder for this library."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "srwm_smt"


def data_dir(given: str | os.PathLike[str] | None = None, fallback: str = "") -> Path:
    """`given`, else `SRWM_SMT_DATA_DIR`, else `fallback`, else the cache. It may be read-only."""
    folder = given or os.environ.get("SRWM_SMT_DATA_DIR") or fallback or cache_dir()
    return Path(folder).expanduser().resolve()


def decoded_path(source: Path, recipe: str) -> Path:
    """Where `source` is cached once decoded by `recipe`. A changed source gets a new path."""
    stat = source.stat()
    identity = (source.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, recipe)
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
    return cache_dir() / "decoded" / f"{digest}.bin"

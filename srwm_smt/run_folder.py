"""The files of a run folder. Reading them needs neither JAX nor the model."""

import importlib.metadata
import itertools
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import pydantic

from srwm_smt import storage
from srwm_smt.errors import InputError, summary
from srwm_smt.migrations import FORMAT_VERSION, upgraded
from srwm_smt.storage import PathLike

TOKENIZER_FILE, INTERVALS_FILE, CLASSES_FILE = "tokenizer.json", "intervals.json", "classes.json"
NO_BETTER = "This run does not beat the trivial baseline."
"""How diagnosis.json begins, if that is so."""
_KEPT = (TOKENIZER_FILE, INTERVALS_FILE, CLASSES_FILE)
_NAMES = (
    "config.json",
    "metrics.jsonl",
    "checkpoints",
    "results.json",
    "samples.json",
    "analysis.json",
    "diagnosis.json",
    "report.html",
    *_KEPT,
)
_SHARING_SECONDS = 60
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


class Record(pydantic.BaseModel):
    """What config.json holds, and an exported file in part; docs/runs.md describes each entry."""

    format_version: pydantic.StrictInt = FORMAT_VERSION
    versions: dict[str, str] = {}
    data_dir: str = ""
    workdir: str = ""
    additions: list[str] = []
    encodings: dict[str, str] = {}
    digests: dict[str, str] = {}
    recipe: str = ""
    """The bundled config from which the run began, if any."""
    chosen: list[str] = []
    """The fields whose values were the caller's, and not the library's."""
    config: dict[str, Any]
    """Resolved."""

    @classmethod
    def parse(cls, content: Any, where: Path) -> "Record":
        """From what this release or an earlier one wrote."""
        try:
            return cls.model_validate(upgraded(content, where))
        except pydantic.ValidationError as errors:
            fault = "{loc[0]}: {msg}".format(**errors.errors()[0])
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            fault = f"{type(error).__name__}: {summary(error)}"
        raise InputError(f"{where} is not a run folder or an exported run ({fault}).")


class RunFolder:
    """One run's folder; docs/runs.md describes each file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.metrics = path / "metrics.jsonl"
        self.events = path / "tensorboard"
        self.profile = path / "profile"
        self.report = path / "report.html"

    @classmethod
    def at(cls, path: PathLike) -> "RunFolder":
        """The folder at `path`, which need not exist yet."""
        return cls(storage.as_path(path))

    def locked(self) -> AbstractContextManager[Callable[[], None]]:
        """Locks the folder or raises. Yields a function that raises if the lock has been lost."""
        refusal = f"Another run is training in {self.path}. Stop it, or use another folder."
        return storage.lock(self.path / ".lock", refusal)

    def saved_steps(self) -> list[int]:
        """The steps whose save has finished, in order."""
        try:  # Not `glob`, which would take a folder that it cannot list for an empty one.
            steps = [x for x in self.checkpoints.iterdir() if x.name.isdecimal()]
        except (FileNotFoundError, NotADirectoryError):
            return []
        if storage.is_remote(self.path):  # On a disk, an unfinished one has a suffix.
            steps = [x for x in steps if (x / "commit_success.txt").exists()]
        return sorted(int(x.name) for x in steps)

    def set_aside_checkpoints(self, after: int) -> None:
        """Moves later checkpoints to damaged/, so that their steps can be saved again."""
        for step in (step for step in self.saved_steps() if step > after):
            places = (self.path / "damaged" / f"{step}.{i}" for i in itertools.count(1))
            place = next(place for place in places if not place.exists())
            if storage.is_remote(place):  # A bucket has no empty folders to move into.
                storage.write_whole(place.parent / ".keep", "")
            place.parent.mkdir(parents=True, exist_ok=True)
            (self.checkpoints / str(step)).rename(place)

    def check_is_shared(self) -> None:
        """Raises unless this host sees the config.json that the first host has written."""
        for _ in range(_SHARING_SECONDS):  # NFS remembers for a while that a file was missing.
            if (self.path / "config.json").exists():
                return
            time.sleep(1)
        raise InputError(f"All hosts must share {self.path}: use gs:// or a shared file system.")

    def read_record(self) -> Record:
        """Reads config.json, and refuses a folder that this release cannot read."""
        if (content := self.read("config.json")) is None:
            problem = "has no config.json" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} is not a run folder: it {problem}.")
        return Record.parse(content, self.path)

    def began(self) -> Record | None:
        """The record of the run to resume, if any. It refuses a folder with someone's files."""
        if self.path.is_file():
            raise InputError(f"{self.path} is a file, not a folder.")
        record = self.read_record() if any((self.path / x).exists() for x in _NAMES) else None
        return record if self.saved_steps() else None

    def write_record(self, record: Record) -> None:
        """Writes config.json, with the versions in use and the folder's present place."""
        versions = {x: installed(x) or "not installed" for x in ("srwm_smt", *LIBRARIES)}
        here = {"versions": versions, "workdir": str(storage.absolute(self.path))}
        self.write("config.json", record.model_dump() | here)

    def read_kept(self) -> dict[str, str]:
        """The text of the files that the model needs beside its weights, by name."""
        paths = {name: self.path / name for name in _KEPT}
        return {name: x.read_bytes().decode() for name, x in paths.items() if x.is_file()}

    def write_kept(self, files: Mapping[str, str]) -> None:
        """The reverse."""
        for name, content in files.items():
            storage.write_whole(self.path / name, content)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, without a last line that a kill truncated."""
        if not self.metrics.exists():
            return []
        content = self.metrics.read_bytes()
        *lines, last = content.decode(json.detect_encoding(content), "replace").split("\n")
        if last.rstrip().endswith("}"):
            lines.append(last)
        return [
            _metrics_line(line, f"{self.metrics}, line {number},")
            for number, line in enumerate(lines, 1)
            if line.strip()
        ]

    def read(self, name: str) -> Any:
        """The content of a JSON file, or None if it is not there."""
        path = self.path / name
        return _parse(path.read_bytes(), str(path)) if path.is_file() else None

    def write(self, name: str, content: Any) -> None:
        """Writes a JSON file."""
        storage.write_whole(self.path / name, to_json(content, indent=2) + "\n")


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None), indent=indent)


def _metrics_line(text: str, where: str) -> dict[str, Any]:
    line = _parse(text, where)
    if not (isinstance(line, dict) and isinstance(line.get("step"), int) and "phase" in line):
        raise InputError(f"{where} has no step or no phase. Fix or remove that line.")
    return line


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def installed(package: str) -> str | None:
    """The version of a package, or None if it is not installed."""
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None

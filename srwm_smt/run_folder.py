"""The files of a run folder. Reading them needs neither JAX nor the model."""

import dataclasses
import importlib.metadata
import json
import math
import os
from pathlib import Path
from typing import Any

from srwm_smt.errors import InputError

PathLike = str | os.PathLike[str]

FORMAT_VERSION = 1
_NAMES = (
    "config.json",
    "metrics.jsonl",
    "checkpoints",
    "results.json",
    "samples.json",
    "analysis.json",
    "report.html",
)
_PACKAGES = ("srwm_smt", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """One run's folder; docs/runs.md describes each file."""

    path: Path

    @classmethod
    def at(cls, path: PathLike) -> "RunFolder":
        """The folder at `path`, which need not exist yet."""
        if "://" in str(path):
            raise InputError(f"A run folder must be a local path, got {path}.")
        return cls(Path(path).expanduser())

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def holds_run_files(self) -> bool:
        """Whether anything here has a name that training would write."""
        return any((self.path / name).exists() for name in _NAMES)

    def has_checkpoint(self) -> bool:
        """Whether a save has ever finished; unfinished ones have a suffix."""
        return any(step.name.isdigit() for step in self.checkpoints.glob("*"))

    def read_config(self) -> dict[str, Any]:
        """Returns config.json, after checking that this release can read the folder."""
        record = self.read("config.json")
        if record is None:
            problem = "has no config.json" if self.path.exists() else "does not exist"
            raise InputError(f"{self.path} is not a run folder: it {problem}.")
        if not isinstance(record, dict) or not isinstance(record.get("format_version"), int):
            raise InputError(f"{self.path} is not a run folder: its config.json is not a run's.")
        if record["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {record['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade srwm_smt."
            )
        if not isinstance(record.get("config"), dict):
            raise InputError(f"{self.path / 'config.json'} has lost its config section.")
        return record

    def write_config(self, config: dict[str, Any], data_dir: Path) -> None:
        """Writes config.json: the resolved config, and what it ran on."""
        record = {
            "format_version": FORMAT_VERSION,
            "versions": {name: _version(name) for name in _PACKAGES},
            "data_dir": str(data_dir),
            "config": config,
        }
        self.write("config.json", record)

    def read_metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, less a last one that a kill cut short."""
        if not self.metrics.exists():
            return []
        *lines, last = self.metrics.read_text(encoding="utf-8-sig").split("\n")
        if last.rstrip().endswith("}"):
            lines.append(last)
        return [
            _parse(line, f"{self.metrics}, line {number},")
            for number, line in enumerate(lines, 1)
            if line.strip()
        ]

    def read(self, name: str) -> Any:
        """The content of a JSON file, or None if it is not there."""
        path = self.path / name
        return _parse(path.read_bytes(), str(path)) if path.is_file() else None

    def write(self, name: str, content: Any) -> None:
        """Writes a JSON file."""
        write_whole(self.path / name, to_json(content, indent=2) + "\n")


def to_json(content: Any, indent: int | None = None) -> str:
    """Strict JSON, in which a number that is not finite is null."""

    def finite(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: finite(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return [finite(value) for value in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(finite(content), indent=indent)


def write_whole(path: Path, text: str) -> None:
    """Replaces a file in one move, so that a kill leaves the old one or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8", errors="replace")
    os.replace(partial, path)


def _parse(text: str | bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{where} is not valid JSON: {error}") from None


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"

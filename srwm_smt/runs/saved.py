"""A run's deployed weights and its record, as a run folder or an exported file holds them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import tensor_files
from srwm_smt.errors import unknown_name
from srwm_smt.run_folder import Record, RunFolder
from srwm_smt.runs import contents
from srwm_smt.smt.settings import is_known_task
from srwm_smt.storage import PathLike, as_path
from srwm_smt.training import checkpoints
from srwm_smt.training.checkpoints import Progress
from srwm_smt.training.experiment import Experiment

_PRETRAINED = "pretrained:"


class Saved(NamedTuple):
    """All that `load` reads. `kept` is `Experiment.kept`, and `results` is results.json."""

    record: Record
    kept: Mapping[str, str]
    results: dict[str, Any] | None
    progress: Progress
    params: Mapping[str, Any]


def located(source: PathLike) -> Path:
    """The path of a run folder or an exported file, or of the bundled "pretrained:NAME"."""
    if not (isinstance(source, str) and source.startswith(_PRETRAINED)):
        return as_path(source)
    folder = Path(__file__).parent / "pretrained"
    files = {f"{_PRETRAINED}{file.stem}": file for file in sorted(folder.glob("*.safetensors"))}
    if source not in files:
        raise unknown_name("model", source, files)
    return files[source]


def read(source: PathLike) -> Saved:
    """Opens a run folder or an exported file."""
    folder = RunFolder(located(source))
    if folder.path.is_file():
        return _read_exported(folder.path)
    record, kept, results = folder.read_record(), folder.read_kept(), folder.read("results.json")
    return Saved(record, kept, results, *checkpoints.read_deployed(folder))


def read_record(source: PathLike) -> Record:
    """`read(source).record`. It does not start JAX's devices."""
    folder = RunFolder(located(source))
    return _read_exported(folder.path).record if folder.path.is_file() else folder.read_record()


def read_kept(source: PathLike) -> Mapping[str, str]:
    """`read(source).kept`, likewise."""
    folder = RunFolder(located(source))
    return _read_exported(folder.path).kept if folder.path.is_file() else folder.read_kept()


def export(path: PathLike, experiment: Experiment, run: Saved) -> None:
    """As `Run.export`."""
    config = ConfigDict(experiment.config.to_dict())
    paths = contents.paths(config)
    for name, value in configs.flatten(config).items():
        may_be_path = name in ("task.tokenizer", "vision.backbone")
        if name in paths or (may_be_path and Path(value).expanduser().exists()):
            config.update_from_flattened_dict({name: Path(value).name})
    content = Record(config=config.to_dict(), digests=run.record.digests).model_dump()
    content |= {"progress": dataclasses.asdict(run.progress), "results": run.results}
    content |= {"kept": dict(experiment.kept)}
    if task := getattr(experiment, "plain_task", None):
        content["plain_task"] = task
    tensor_files.write(path, run.params, content)


def _read_exported(path: Path) -> Saved:
    params, content = tensor_files.read(path)
    record = Record.parse(content, path)
    if "plain_task" in content and not is_known_task(record.config["task"]["name"]):
        record.config["task"] = content["plain_task"]
    progress = Progress(**content["progress"])
    return Saved(record, content.get("kept", {}), content.get("results"), progress, params)

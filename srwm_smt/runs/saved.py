"""A run's deployed weights and its record, as a run folder or an exported file holds them."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import tensor_files
from srwm_smt.errors import InputError, summary, unknown_name
from srwm_smt.migrations import FORMAT_VERSION, upgraded
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs import contents
from srwm_smt.smt.settings import is_known_task
from srwm_smt.storage import PathLike, as_path
from srwm_smt.training import checkpoints
from srwm_smt.training.checkpoints import Progress
from srwm_smt.training.experiment import Experiment

_PRETRAINED = "pretrained:"


class Saved(NamedTuple):
    """`record` is config.json's content, with the "results" and the "kept" files."""

    record: dict[str, Any]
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
    return Saved(read_record(source), *checkpoints.read_deployed(folder))


def read_record(source: PathLike) -> dict[str, Any]:
    """`read(source).record`. It does not start JAX's devices."""
    folder = RunFolder(located(source))
    if folder.path.is_file():
        return _read_exported(folder.path).record
    return folder.read_config() | {
        "results": folder.read("results.json"),
        "kept": folder.read_kept(),
    }


def export(path: PathLike, experiment: Experiment, run: Saved) -> None:
    """As `Run.export`."""
    config = ConfigDict(experiment.config.to_dict())
    for name, value in configs.flatten(config).items():
        is_path = (
            name in ("task.tokenizer", "vision.backbone") and Path(value).expanduser().exists()
        )
        if is_path or name in contents.paths(config):
            config.update_from_flattened_dict({name: Path(value).name})
    record = {"format_version": FORMAT_VERSION, "config": config.to_dict()}
    record |= {"progress": dataclasses.asdict(run.progress), "results": run.record["results"]}
    record |= {"kept": dict(experiment.kept), "digests": run.record.get("digests", {})}
    if task := getattr(experiment, "plain_task", None):
        record["plain_task"] = task
    tensor_files.write(path, run.params, record)


def _read_exported(path: Path) -> Saved:
    params, record = tensor_files.read(path)
    try:
        config = (record := upgraded(record, path))["config"]
        if "plain_task" in record and not is_known_task(config["task"]["name"]):
            config["task"] = record["plain_task"]
        record = {"results": None, "kept": {}} | record
        return Saved(record, Progress(**record["progress"]), params)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} is not an exported run: it lacks {summary(error)}.") from None

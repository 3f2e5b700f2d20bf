"""Completes a config from the `data` that a program passes to `train`."""

from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.data import batches, frames
from srwm_smt.data.given_examples import GivenExamples
from srwm_smt.data.given_sequences import Given
from srwm_smt.errors import InputError
from srwm_smt.rl import gym
from srwm_smt.runs import contents, inheriting, methods
from srwm_smt.smt.task_fields import TASK_FIELDS


def complete(
    config: ConfigDict, data: Any, began: Mapping[str, Any], chosen: Collection[str] = ()
) -> tuple[ConfigDict, Any]:
    """The resolved config, and `data` as its experiment takes it. `config` is changed.

    `began` is the record of a run that has trained already, and `chosen` the fields that the
    caller set.
    """
    if data is not None:
        for name, path in contents.paths(config).items():
            if not (name.endswith("_from") or frames.is_copy(path)):
                raise InputError(f"Pass data= or set {name}, not both.")
        if tables := _tables(config, data):
            configs.override(config, {name: frames.kept(x) for name, x in tables.items()})
            data = None
        else:
            _point_at_python(config)
    if began:
        inheriting.from_record(config, began, chosen)
    if data is not None:
        take = {"smt": _sequences, "fewshot": _examples, "rl": _environment}[config.experiment]
        data = take(config, data, began.get("config", {}))
    return methods.resolve(config), data


def _tables(config: ConfigDict, data: Any) -> dict[str, Any]:
    """Any data frames in `data`, by the field that would name their files."""
    if config.experiment == "fewshot":
        return {"data.path": data} if frames.is_frame(data) else {}
    if config.get("task", {}).get("name") != "series":
        return {}
    sources = {"train": data} if frames.is_frame(data) else batches.by_split(data)
    fields = {"train": "task.path", "valid": "task.valid_path", "test": "task.test_path"}
    are_tables = all(map(frames.is_frame, sources.values()))
    return {fields[split]: x for split, x in sources.items() if are_tables}


def _point_at_python(config: ConfigDict) -> None:
    if config.experiment == "smt" and config.task.name != "data":
        with config.unlocked():
            for name in set(config.task) - {"length", "as_given"}:
                del config.task[name]
            config.task.update(TASK_FIELDS["data"].model_dump() | {**config.task, "name": "data"})
    elif config.experiment == "fewshot":
        config.data.name = GivenExamples.NAME
    elif config.experiment == "rl":
        config.env.update(name=gym.FACTORY, library="gymnasium")


def _sequences(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> Given:
    given, was = Given(data, config.task.as_given), began.get("task", {})
    if config.task.labels and list(map(str, config.task.labels)) == list(
        map(str, was.get("labels", ()))
    ):
        config.task.labels = was["labels"]  # A flag gives them as text.
    config.task.update(given.measure(config.task.to_dict(), was.get("name") == "data"))
    return given


def _examples(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> GivenExamples:
    given = GivenExamples(data, config.images.size, config.images.channels)
    if not began:
        given.check_labels_differ()
    if given.features:
        config.vision.update(name="none", features=config.vision.features or given.features)
    return given


def _environment(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> Any:
    if not callable(data):
        raise InputError(f"data must be a function that returns a new environment; got {data!r}.")
    gym.measure(config.env, data)
    return data

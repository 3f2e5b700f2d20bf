"""Completes a config from the `data` that a program passes to `train`."""

from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields
from srwm_smt.data.given_examples import GivenExamples
from srwm_smt.data.given_sequences import Given
from srwm_smt.errors import InputError
from srwm_smt.rl import gym
from srwm_smt.runs import contents, methods
from srwm_smt.smt.task_fields import TASK_FIELDS


def complete(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> tuple[ConfigDict, Any]:
    """The resolved config, and `data` as its experiment takes it. `config` is changed.

    `began` is the stored config of a run that resumes. Its measured fields are not measured
    again, since an iterator would give other values.
    """
    if data is not None:
        for name in (x for x in contents.paths(config) if not x.endswith("_from")):
            raise InputError(f"Pass data= or set {name}, not both.")
        _point_at_python(config)
    now, was = configs.flatten(config), configs.flatten(began)
    for name in fields.marked(methods.schema(config), fields.MEASURED):
        if name in now and not now[name] and was.get(name):
            configs.override(config, {name: was[name]})
    if data is not None:
        take = {"smt": _sequences, "fewshot": _examples, "rl": _environment}[config.experiment]
        data = take(config, data)
    return methods.resolve(config), data


def _point_at_python(config: ConfigDict) -> None:
    if config.experiment == "smt" and config.task.name != "data":
        with config.unlocked():
            for name in set(config.task) - {"length"}:
                del config.task[name]
            own = TASK_FIELDS["data"].model_dump() | {"name": "data", "length": config.task.length}
            config.task.update(own)
    elif config.experiment == "fewshot":
        config.data.name = GivenExamples.NAME
    elif config.experiment == "rl":
        config.env.update(name=gym.FACTORY, library="gymnasium")


def _sequences(config: ConfigDict, data: Any) -> Given:
    given = Given(data, {split: config.eval[f"{split}_sequences"] for split in ("valid", "test")})
    config.task.update(given.measure(config.task.to_dict()))
    return given


def _examples(config: ConfigDict, data: Any) -> GivenExamples:
    given = GivenExamples(data, config.images.size, config.images.channels)
    if given.features:
        config.vision.update(name="none", features=config.vision.features or given.features)
    return given


def _environment(config: ConfigDict, data: Any) -> Any:
    if not callable(data):
        raise InputError(f"data must be a function that returns a new environment; got {data!r}.")
    gym.measure(config.env, data)
    return data

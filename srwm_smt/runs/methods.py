"""The three methods by name, and how a config for one is completed and checked."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields, storage
from srwm_smt.errors import InputError, NoData, suggestion, unknown_name
from srwm_smt.fewshot import settings as fewshot_settings
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.nn.cores import CORES
from srwm_smt.ops.selection import IMPLEMENTATIONS
from srwm_smt.rl import settings as rl_settings
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.smt import settings as smt_settings
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.training.experiment import Experiment

# Each settings module has `schema`, `settle` and `phase_names`.
_METHODS: dict[str, tuple[ModuleType, Any]] = {
    "smt": (smt_settings, SMTExperiment),
    "fewshot": (fewshot_settings, FewShotExperiment),
    "rl": (rl_settings, RLExperiment),
}


def experiment(
    config: ConfigDict, data_dir: Path, data: Any = None, kept: Mapping[str, str] | None = None
) -> Experiment:
    """The model of a resolved config, given what `own_data.complete` and `Experiment.kept` gave."""
    return _METHODS[config.experiment][1](config, data_dir, data, kept)


def kind(config: ConfigDict) -> type[Experiment]:
    """The class of a config's experiment."""
    schema(config)
    return _METHODS[config.experiment][1]


def phase_names(config: ConfigDict) -> list[str]:
    """The sections of a resolved config that train, in order."""
    return list(config.phases) or _METHODS[config.experiment][0].phase_names(config)


def schema(config: Any) -> fields.Schema:
    """The declarations of a config's fields."""
    if str(config.get("experiment")) not in _METHODS:
        raise unknown_name("experiment", config.get("experiment"), _METHODS)
    return _METHODS[config["experiment"]][0].schema(config)


def marked(config: Any, mark: str) -> tuple[str, ...]:
    """The names of a config's fields that are `FREE`, a `PATH`, `MEASURED` or a `RULE`."""
    return fields.marked(schema(config), mark)


def default_values(config: Any) -> dict[str, Any]:
    """The default of each of a config's fields, by dotted name."""
    return configs.flatten(fields.defaults(schema(config)))


def completed(given: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A copy with plain values, absolute paths and no field missing. It reads no data."""
    try:
        plain = json.loads(json.dumps(given.to_dict() if isinstance(given, ConfigDict) else given))
    except TypeError as error:
        raise InputError(f"A config holds only numbers, text and tuples: {error}.") from None
    sections = schema(plain)
    config = fields.defaults(sections)
    known = configs.flatten(config)
    for name, value in configs.flatten(plain).items():
        section, _, field = name.partition(".")
        is_open = section in sections and sections[section].model_config.get("extra") == "allow"
        if is_open and field and name not in known:
            if "." in field:
                raise InputError(f"{name} lies too deep: the section {section} takes no sections.")
            config[section][field] = value
        else:
            config.update_from_flattened_dict({name: configs.parsed(known, name, value)})
    for name in filter(config.get, fields.marked(sections, fields.PATH)):
        if storage.is_remote(config[name]) and not name.endswith("_from"):
            raise InputError(f"{name} must be a local path. Copy or mount {config[name]}.")
        config.update_from_flattened_dict({name: str(storage.absolute(config[name]))})
    return config


def resolve(given: ConfigDict | Mapping[str, Any], *, needs_data: bool = True) -> ConfigDict:
    """A `completed` copy as a run folder stores it: checked, and with its data measured."""
    config = completed(given)
    sections = schema(config)
    with contextlib.suppress(*[] if needs_data else [NoData]):
        _METHODS[config.experiment][0].settle(config)
    _check_core(config)
    phases = [name for name, section in sections.items() if isinstance(section, fields.PhaseFields)]
    for name in config.phases:
        if name not in phases:
            raise unknown_name("phase", name, phases)
        if config.phases.count(name) > 1:
            raise InputError(f"phases must name each phase once, got {', '.join(config.phases)}.")
    return config.lock()


def _has_updater(config: ConfigDict) -> bool:
    return (config.experiment, config.core.name) == ("smt", smt_settings.MEMORY_CORE)


def _check_core(config: ConfigDict) -> None:
    core, choices = config.core, ("auto", *IMPLEMENTATIONS)
    configs.check_range("core.layers", core.layers, int(core.name != "feedforward"))
    if core.implementation not in choices:
        raise unknown_name("core.implementation", core.implementation, choices)
    if not _has_updater(config):
        CORES.check(core.name)


def unused_fields(config: ConfigDict) -> dict[str, InputError]:
    """For each field that is set to no effect, the error that refuses it in a new run.

    These are a `RULE` that differs from its default, and a name that nothing declares, where the
    chosen core, task or phase does not take them. A stored run keeps any that it has.
    """
    core, usual, rules = config.core, default_values(config), marked(config, fields.RULE)
    taken = {"model.updater"}
    if not _has_updater(config):
        taken = {f"core.{x}" for x in (*CORES.parameters(core.name), *CORES.taken(core.name, core))}
    if config.experiment == "smt":
        taken |= smt_settings.taken_fields(config)
    errors = {}
    for name, value in configs.flatten(config).items():
        # A rule that is off, as the bound is in a `:paper` config, suits any core.
        is_set = name not in usual or (name in rules and value not in (usual[name], 0))
        if is_set and name not in taken:
            section = name.partition(".")[0].replace("model", "core")
            part = f"{section} {config[section].name!r}" if "name" in config[section] else section
            hint = f"Leave it at {usual.get(name)!r}, or choose a core that does."
            if name not in usual:
                near = [x for x in (*usual, *taken) if x.startswith(f"{section}.")]
                hint = suggestion(name, near)
            errors[name] = InputError(f"The {part} does not use {name}, set to {value!r}. {hint}")
    return errors

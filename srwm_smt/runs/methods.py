"""The three methods by name, and how a config for one is completed and checked."""

import json
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import storage
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.fewshot import settings as fewshot_settings
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.nn.cores import check_core
from srwm_smt.ops.selection import IMPLEMENTATIONS
from srwm_smt.rl import settings as rl_settings
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.smt import settings as smt_settings
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.training.experiment import Experiment

# Each settings module has `defaults`, `settle`, `phase_names` and `PATH_FIELDS`.
_METHODS: dict[str, tuple[ModuleType, Callable[[ConfigDict, Path], Experiment]]] = {
    "smt": (smt_settings, SMTExperiment),
    "fewshot": (fewshot_settings, FewShotExperiment),
    "rl": (rl_settings, lambda config, _: RLExperiment(config)),
}


def experiment(config: ConfigDict, data_dir: Path) -> Experiment:
    """The model and the data of a resolved config."""
    return _METHODS[config.experiment][1](config, data_dir)


def phase_names(config: ConfigDict) -> list[str]:
    """The sections of a resolved config that train, in order."""
    return _METHODS[config.experiment][0].phase_names(config)


def resolve(given: ConfigDict) -> ConfigDict:
    """A checked copy as a run folder stores it: plain values, absolute paths, no field missing."""
    try:
        plain = json.loads(json.dumps(given.to_dict()))
    except TypeError as error:
        raise InputError(f"A config holds only numbers, text and tuples: {error}.") from None
    if str(plain.get("experiment")) not in _METHODS:
        raise unknown_name("experiment", plain.get("experiment"), _METHODS)
    settings = _METHODS[plain["experiment"]][0]
    config = settings.defaults()
    known = configs.flatten(config)
    for name, value in configs.flatten(plain).items():
        # A task or a core brings fields of its own. Anywhere else a new name is a misspelling.
        section, _, field = name.partition(".")
        if section in ("task", "core") and section in config and field and name not in known:
            if "." in field:
                raise InputError(f"{name} lies too deep: the section {section} takes no sections.")
            config[section][field] = value
        else:
            configs.override(config, {name: value})
    fields = configs.flatten(config)
    for name in filter(fields.get, ("init_from", *settings.PATH_FIELDS)):
        if storage.is_remote(fields[name]) and not name.endswith("_from"):
            raise InputError(f"{name} must be a local path. Copy or mount {fields[name]}.")
        configs.override(config, {name: storage.absolute(fields[name])})
    configs.check_common(config)
    configs.check_choice(config, "core.implementation", ("auto", *IMPLEMENTATIONS))
    if (config.experiment, config.core.name) != ("smt", smt_settings.MEMORY_CORE):
        check_core(config.core.name)
    settings.settle(config)
    return config.lock()

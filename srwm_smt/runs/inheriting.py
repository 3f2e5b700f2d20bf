"""The fields that a config takes from weights that exist already, in place of its own defaults."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields
from srwm_smt.errors import InputError
from srwm_smt.nn.cores import CORES
from srwm_smt.runs import methods, saved


def from_record(config: ConfigDict, record: Mapping[str, Any], chosen: Collection[str]) -> None:
    """For a run that resumes, in place: what it measured, and the defaults that it began with.

    An iterator, or a later release, might measure other values. `chosen` fields stay as they are.
    """
    now, was = configs.flatten(config), configs.flatten(record["config"])
    measured, defaults = (
        fields.marked(methods.schema(config), fields.MEASURED),
        record.get("inherited", {}),
    )
    for name in now.keys() & was.keys():
        is_default = name in defaults and now[name] == defaults[name] and name not in chosen
        if is_default or (name in measured and not now[name] and was[name]):
            configs.override(config, {name: was[name]})


def from_weights(config: ConfigDict, chosen: Collection[str]) -> dict[str, Any]:
    """Gives a new run the update rule that the weights of `init_from` trained with, in place.

    Returns:
        The defaults that this replaced, by field.
    """
    if not config.get("init_from") or config.core.name not in CORES.factories:
        return {}
    source, schema = config.init_from, methods.schema(config)
    usual, was = (
        configs.flatten(x) for x in (fields.defaults(schema), saved.read_record(source)["config"])
    )
    taken = [f"core.{x}" for x in CORES.taken(config.core.name, config.core)]
    replaced = {}
    for name in fields.marked(schema, fields.RULE) if was["core.name"] == config.core.name else ():
        if name not in taken or (trained := was.get(name, usual[name])) == (asked := config[name]):
            continue
        if name in chosen or asked != usual[name]:
            raise InputError(
                f"The weights of {source} trained with {name}={trained!r}, and this run has "
                f"{asked!r}. Set {name}={trained!r}. Or start from a copy with the other value: "
                f"srwm_smt.load({source!r}, overrides={{{name!r}: {asked!r}}}).export(FILE)."
            )
        warnings.warn(f"{name} is {trained!r}, as the weights of {source} trained.", stacklevel=3)
        configs.override(config, {name: trained})
        replaced[name] = asked
    return replaced

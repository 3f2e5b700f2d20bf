"""The fields that a config takes from weights that exist already, in place of its own defaults."""

import warnings
from collections.abc import Mapping
from typing import Any

from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import fields, migrations
from srwm_smt.errors import InputError
from srwm_smt.nn.cores import CORES
from srwm_smt.run_folder import Record
from srwm_smt.runs import methods


def chosen(config: ConfigDict) -> set[str]:
    """The fields that have the caller's values, and not a bundled config's or the defaults."""
    origin = configs.origin(config)
    ours = {**methods.default_values(config), **(origin.values if origin.recipe else {})}
    other = {name for name, x in configs.flatten(config).items() if x != ours.get(name)}
    return other | origin.set_in_file | origin.overridden


def from_record(config: ConfigDict, began: Record) -> ConfigDict:
    """The config with which a run resumes. `config` is changed.

    What was measured keeps its value, since an iterator or a later release might measure another.
    Under the recipe that it began with, so does each field that the caller chose neither then nor
    now, whatever this release would give it.
    """
    if config.experiment != began.config.get("experiment"):
        return config
    own, was = chosen(config) | set(began.chosen), configs.flatten(methods.completed(began.config))
    measured = methods.marked(config, fields.MEASURED)
    unset = [name for name, x in configs.flatten(config).items() if name in measured and not x]
    configs.override(config, {name: was[name] for name in unset if was.get(name)})
    recipe = migrations.current_recipe(began.recipe)
    if recipe not in (configs.origin(config).recipe, migrations.ANY_RECIPE):
        return config

    now = configs.flatten(config)
    own |= _following_steps(config, was, own)
    # A rule that is newer than the run may only seem chosen, by following a field that was.
    newer = set(methods.marked(config, fields.RULE)) - configs.flatten(began.config).keys()
    own -= newer - configs.origin(config).overridden
    kept = {name: x for name, x in was.items() if name not in own}
    news = [
        f"{name}={x!r}"
        for name, x in kept.items()
        if now.get(name, x) != x and name not in measured and not name.endswith(".schedule_steps")
    ]
    if news:
        warnings.warn(f"The run keeps what it began with: {', '.join(news)}.", stacklevel=5)
    values = kept | {name: x for name, x in now.items() if name in own}
    return methods.completed(unflatten_dict(values, sep="."))


def _following_steps(config: ConfigDict, was: Mapping[str, Any], own: set[str]) -> set[str]:
    """The fields that have moved, by a reference, because the caller has lengthened a phase."""
    now = configs.flatten(config)
    steps = {name: was[name] for name in now.keys() & was & own if name.endswith(".steps")}
    before = configs.flatten(configs.copied(config, steps))
    return {name for name in now if now[name] != before[name]}


def from_weights(config: ConfigDict, trained: Mapping[str, Any]) -> None:
    """Gives a new run the update rule of `init_from`, whose config was `trained`, in place."""
    source, core, was = config.init_from, config.core, configs.flatten(trained)
    if core.name not in CORES.factories or core.name != was["core.name"]:
        return
    usual, own = methods.default_values(config), chosen(config)
    taken = [f"core.{x}" for x in CORES.taken(core.name, core)]
    for name in methods.marked(config, fields.RULE):
        if name not in taken or (rule := was.get(name, usual[name])) == (asked := config[name]):
            continue
        # A bundled config's unit heads are only its default, unlike the radius of a `:paper` one.
        if name in own or (asked != usual[name] and name != "core.unit_heads"):
            raise InputError(
                f"The weights of {source} trained with {name}={rule!r}, and this run has "
                f"{asked!r}. Set {name}={rule!r}. Or start from a copy with the other value: "
                f"srwm_smt.load({source!r}, overrides={{{name!r}: {asked!r}}}).export(FILE)."
            )
        warnings.warn(f"{name} is {rule!r}, as the weights of {source} trained.", stacklevel=4)
        configs.override(config, {name: rule})

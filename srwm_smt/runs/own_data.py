"""Completes a config from the `data` that a program passes to `train`."""

from collections.abc import Collection, Mapping
from typing import Any

from ml_collections import ConfigDict

from srwm_smt.data import frames
from srwm_smt.errors import InputError
from srwm_smt.runs import contents, inheriting, methods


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
        data = methods.kind(config).point_at(config, data)
    if began:
        inheriting.from_record(config, began, chosen)
    if data is not None:
        data = methods.kind(config).take_data(config, data, began.get("config", {}))
    return methods.resolve(config), data

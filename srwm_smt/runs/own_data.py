"""Completes a config from the `data` that a program passes to `train`."""

from typing import Any

from ml_collections import ConfigDict

from srwm_smt.data import frames
from srwm_smt.errors import InputError
from srwm_smt.run_folder import Record
from srwm_smt.runs import contents, inheriting, methods


def complete(config: ConfigDict, data: Any, began: Record | None) -> tuple[ConfigDict, Any]:
    """The resolved config, and `data` as its experiment takes it. `config` is changed.

    `began` is the record of a run that has trained already.
    """
    if data is not None:
        for name, path in contents.paths(config).items():
            if not (name.endswith("_from") or frames.is_copy(path)):
                raise InputError(f"Pass data= or set {name}, not both.")
        data = methods.kind(config).point_at(config, data)
    if began:
        config = inheriting.from_record(config, began)
    if data is not None:
        data = methods.kind(config).take_data(config, data, began.config if began else {})
    return methods.resolve(config), data

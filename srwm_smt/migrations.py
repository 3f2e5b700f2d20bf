"""Brings the record of a stored run or an export to today's format. It computes what it did."""

import copy
from typing import Any

from srwm_smt.errors import InputError

FORMAT_VERSION = 2

# Defaults that have changed since format 1, which a run of that format does not take on resuming.
_NEW_DEFAULTS = {
    "core.radius": 16.0,
    "eval.calibrate": True,
    "task.as_given": False,
    "task.pooled": False,
}
_NEW_DEFAULTS_BY_TASK: dict[str, dict[str, Any]] = {
    "data": {"eval.test_sequences": 0},
    "series": {"smt.optimizer": "muon", "dmt.optimizer": "muon"},
}


def upgraded(record: dict[str, Any], where: object) -> dict[str, Any]:
    """A copy in which each field that did not exist has the value that does what runs did."""
    if (version := record["format_version"]) > FORMAT_VERSION:
        raise InputError(
            f"{where} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade srwm_smt."
        )
    if version == FORMAT_VERSION:
        return record
    config = copy.deepcopy(dict(record["config"]))
    for section, fields in _lacking(config).items():
        config[section] = fields | config[section]
    own = _NEW_DEFAULTS_BY_TASK.get(config.get("task", {}).get("name"), {})
    return record | {"config": config, "inherited": _NEW_DEFAULTS | own}


def _lacking(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    if config.get("experiment") == "fewshot":
        for section in ("data", "second_data", "test_data"):
            if config.get(section, {}).get("path"):
                found[section] = {"class_depth": 1, "columns": ["*"]}
    elif config.get("experiment") == "smt":
        found["eval"], task = {"calibrate": False}, config["task"]
        is_bundled = "test_path" in task or "targets_per" in task  # A user's may have such a name.
        if is_bundled and task["name"] in ("text", "tokens", "vectors", "series", "data"):
            found["task"] = {"as_given": True}
        if is_bundled and task.get("origin"):  # So that `step` refuses values that have lost it.
            reach = max(
                abs(a) + 4 * b for a, b in zip(task["mean"], task["deviation"], strict=True)
            )
            found["task"] = found.get("task", {}) | {"limits": [-reach, reach]}
        if is_bundled and task["name"] == "series":
            found["task"] |= {"pooled": True, "zone": "none"}
    return found

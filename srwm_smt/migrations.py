"""Brings the record of a stored run or an export to today's format. It computes what it did."""

import copy
import re
from typing import Any

from srwm_smt.errors import InputError

FORMAT_VERSION = 2

REPLACED_CONFIGS = {
    "smt/keys_values_slots": ("smt/keys_values", ""),
    "smt/needle_bptt": ("smt/needle", "with method=bptt"),
    "smt/parity": ("formal/parity", "(with method=smt for SMT; its labels are the opposite)"),
    "smt/stories": ("smt/text", ""),
    "smt/tinystories": ("smt/text", ""),
    "smt/tinystories_bptt": ("smt/text", "with method=bptt"),
}
"""For each removed config, the one under which its runs resume, and what else to say of that."""

ANY_RECIPE = "unknown"
"""Format 1 did not note from which config a run began."""
# Nor did it note what the caller chose. No release changes these fields of a recipe, so they count.
_NEVER_KEPT = re.compile(
    r"experiment|method|seed|shard_state|profile_steps|\w+_seconds"
    r"|.*(path|_from|\.name|\.implementation)"
)


def current_recipe(recipe: str) -> str:
    """Today's name for a stored "name:variant"."""
    name, colon, variant = recipe.partition(":")
    return REPLACED_CONFIGS[name][0] + colon + variant if name in REPLACED_CONFIGS else recipe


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
    origin = {"recipe": ANY_RECIPE, "chosen": _chosen(config)}
    return record | origin | {"format_version": FORMAT_VERSION, "config": config}


def _chosen(config: dict[str, Any]) -> list[str]:
    names = [f"{k}.{field}" for k, x in config.items() if isinstance(x, dict) for field in x]
    if config.get("task", {}).get("name") == "parity":  # Its replacement has another task and core.
        names = [name for name in names if not name.endswith(".name")]
    return list(filter(_NEVER_KEPT.fullmatch, [*config, *names]))


def _lacking(config: dict[str, Any]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    if config.get("experiment") == "fewshot":
        for section in ("data", "second_data", "test_data"):
            if config.get(section, {}).get("path"):
                found[section] = {"class_depth": 1, "columns": ["*"]}
    elif config.get("experiment") == "smt":
        found["eval"], task = {"calibrate": False, "across_phases": False}, config["task"]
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

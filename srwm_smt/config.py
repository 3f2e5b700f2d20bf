"""Loads configs by name or path, and overrides their fields."""

import ast
import contextlib
import copy
import csv
import functools
import inspect
import io
import math
import os
import re
import runpy
import types
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
from ml_collections import ConfigDict, FieldReference

from srwm_smt.errors import InputError, unknown_name
from srwm_smt.migrations import REPLACED_CONFIGS

VARIANTS = ("smoke", "cpu", "paper")
_DEFAULT_VARIANT = "cpu"
NO_VALUE: Any = object()
"""The override of a bare flag, which only a bool may be."""
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_PARSERS: dict[type, pydantic.TypeAdapter] = {kind: pydantic.TypeAdapter(kind) for kind in _KINDS}


def _is_names(value: Any) -> bool:
    return isinstance(value, tuple) and all(isinstance(x, str) for x in value)


class Config(ConfigDict):
    """A `ConfigDict` in which 1e5 is a whole number, and a tuple of names takes a list or text."""

    def __setitem__(self, name: str, value: Any) -> None:
        old = self[name] if name in self else None  # noqa: SIM401  # `get` is slow on a miss.
        if isinstance(value, float) and value.is_integer() and type(old) is int:
            value = int(value)
        if _is_names(old) and isinstance(value, str):
            value = [x.strip() for x in next(csv.reader([value], skipinitialspace=True), [])]
        if isinstance(old, tuple) and isinstance(value, list):
            value = tuple(value)
        super().__setitem__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _set_origin(self, state.get("_origin"))


class Origin(NamedTuple):
    """Who gave a config its values. It is kept beside the fields, and not among them."""

    name: str = ""
    """What `load_config` was given."""
    recipe: str = ""
    """The "name:variant" of the bundled config or the recipe that it is, or began as."""
    set_in_file: frozenset[str] = frozenset()
    """The fields that such a file changed."""
    overridden: frozenset[str] = frozenset()
    """The fields that were set after loading, up to the last `override`."""
    values: Mapping[str, Any] = {}
    """Every field's value after that `override`, by which a later assignment shows."""


def bundled() -> dict[str, Path]:
    """The configs that come with the library, by name."""
    package = Path(__file__).parent
    # A wheel holds them in the package, and a checkout beside it.
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {f"{file.parent.name}/{file.stem}": file for file in sorted(folder.glob("*/*.py"))}


def described(file: Path) -> tuple[str, str]:
    """A bundled config's duration and purpose, from its docstring."""
    text = ast.get_docstring(ast.parse(file.read_text("utf-8"))) or ""
    minutes = re.search(r"takes about (\d+) minute", text)
    return f"{minutes[1]} min" if minutes else "not timed", text.partition("\n")[0]


def load_config(
    name: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> ConfigDict:
    """Loads a config, locked so that a misspelt field is an error.

    Args:
        name: a bundled name or the path of a Python file that defines `get_config(variant)`,
            then optionally a colon and the variant: "smt/needle:smoke".
        overrides: values by dotted field name, such as {"smt.steps": 100}.

    Returns:
        An `ml_collections.ConfigDict`.
    """
    name, colon, variant = (given := str(name)).rpartition(":")
    if not colon or os.sep in variant:
        name, variant = name + colon + variant, ""
    variant, file = variant or _DEFAULT_VARIANT, Path(name).expanduser()
    if is_bundled := name in bundled():
        file = bundled()[name]
        if variant not in VARIANTS:
            raise unknown_name("variant", variant, VARIANTS)
    elif name in REPLACED_CONFIGS:
        replacement = " ".join(REPLACED_CONFIGS[name]).strip()
        raise InputError(f"The config {name} has been removed. Use {replacement}.")
    elif not file.is_file():
        if file.suffix == ".py":
            raise InputError(f"The config file {file} does not exist.")
        raise unknown_name("config", name, bundled())
    elif file.suffix != ".py":
        raise InputError(f"A config file is Python that defines get_config; {file} is not.")
    get_config = runpy.run_path(str(file)).get("get_config")
    if not callable(get_config):
        raise InputError(f"{file} does not define get_config(variant).")
    config = get_config(variant) if inspect.signature(get_config).parameters else get_config()
    if not isinstance(config, ConfigDict):
        raise InputError(
            f"get_config in {file} returned {type(config).__name__}, not a ConfigDict."
        )
    recipe = f"{name}:{variant}" if is_bundled else origin(config).recipe
    set_in_file = frozenset() if is_bundled else origin(config).set_in_file.union(changes(config))
    _set_origin(config, Origin(given, recipe, set_in_file, values=flatten(config)))
    return override(config.lock(), overrides or {})


def origin(config: ConfigDict) -> Origin:
    """That of this config, or of the config of which it is a copy."""
    return vars(config).get("_origin") or Origin(values=flatten(config))


def from_recipe(config: ConfigDict, recipe: str, given: Iterable[str]) -> ConfigDict:
    """Notes that all of `config` but the fields `given` is the library's, as in a bundled one."""
    _set_origin(config, Origin("", recipe, frozenset(given), values=flatten(config)))
    return config


def _set_origin(config: ConfigDict, source: Origin | None) -> None:
    object.__setattr__(config, "_origin", source)


def following(like: Any, rule: Callable[..., Any], *arguments: Any) -> FieldReference:
    """A field, of the type of `like`, that is `rule` of these references or values until set."""
    op = types.SimpleNamespace(fn=functools.partial(_ignoring_first, rule), args=arguments)
    return FieldReference(like, op=op)


def _ignoring_first(rule: Callable[..., Any], _: Any, *values: Any) -> Any:
    return rule(*values)


def changes(config: ConfigDict) -> dict[str, Any]:
    """The fields that were set after loading, without those that only follow an override."""
    source = origin(config)
    return {
        name: x
        for name, x in flatten(config).items()
        if name in source.overridden or x != source.values.get(name)
    }


def as_flag(value: Any) -> str:
    """The text that `override` parses as this value."""
    if not isinstance(value, tuple | list):
        return str(value)
    csv.writer(text := io.StringIO(), lineterminator="").writerow(value)
    return text.getvalue()


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Every field's value, by dotted name."""
    fields: dict[str, Any] = {}
    for name, value in config.items():
        nested = isinstance(value, ConfigDict | Mapping)
        fields |= flatten(value, f"{prefix}{name}.") if nested else {prefix + name: value}
    return fields


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets fields in place, by dotted name. Text is parsed as the field's type."""
    fields, overridden = flatten(config), frozenset({*changes(config), *overrides})
    for name, value in overrides.items():
        config.update_from_flattened_dict({name: parsed(fields, name, value)})
    _set_origin(config, origin(config)._replace(overridden=overridden, values=flatten(config)))
    return config


def copied(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """As `override`, on a copy."""
    _set_origin(twin := copy.deepcopy(config), origin(config))
    return override(twin, overrides)


def parsed(fields: Mapping[str, Any], name: str, value: Any) -> Any:
    """`value` as the type of the field `name`, which is one of a flattened config's `fields`."""
    if name not in fields:
        raise _unknown_field(name, fields)
    if value is NO_VALUE:
        if not isinstance(fields[name], bool):
            raise InputError(f"--config.{name} needs a value, as in --config.{name}=VALUE.")
        return True
    are_names = _is_names(fields[name]) and isinstance(value, str | list | tuple)
    return value if are_names else _as_type_of(fields[name], name, value)


def _unknown_field(name: str, fields: Iterable[str]) -> InputError:
    # The right name in the wrong section is too far away for a spelling match.
    section, _, leaf = name.rpartition(".")
    moved = [field for field in fields if field.rpartition(".")[2] == leaf]
    misspelt_section = section and not any(field.startswith(section + ".") for field in fields)
    if moved and not misspelt_section:
        choices = " or ".join(map(repr, moved))
        return InputError(f"Unknown config field {name!r}. Did you mean {choices}?")
    return unknown_name("config field", name, fields)


def _as_type_of(old: Any, name: str, value: Any) -> Any:
    if type(old) not in _PARSERS:
        is_no_list = isinstance(old, list) and not isinstance(value, list | tuple)
        if isinstance(value, str) or _is_names(old) or is_no_list:
            raise InputError(f"{name} is a {type(old).__name__}, and cannot be set to {value!r}.")
        return value
    kind, value = type(old), os.fspath(value) if isinstance(value, os.PathLike) else value
    with contextlib.suppress(ValueError):
        if kind is int and isinstance(value, str) and "e" in value.lower():
            return _PARSERS[int].validate_python(float(value))  # As in 1e5.
        if kind is bool or not isinstance(value, bool):  # pydantic would take True for 1.
            return _PARSERS[kind].validate_python(value)
    raise InputError(f"{name} must be {_KINDS[kind]}, got {value!r}.")


def profiled_steps(config: ConfigDict) -> range:
    """The steps that `profile_steps` names: none for "", one for "10", six for "10-15"."""
    if not config.profile_steps:
        return range(0)
    found = re.fullmatch(r"([1-9]\d{0,9})(?:-(\d{1,10}))?", config.profile_steps)
    if not (steps := found and range(int(found[1]), int(found[2] or found[1]) + 1)):
        raise InputError(
            "profile_steps must be a step or FIRST-LAST, counted from 1, such as 10-15, "
            f"got {config.profile_steps!r}."
        )
    return steps


def check_range(name: str, value: float, least: float, most: float = math.inf) -> None:
    """Raises unless `value` is finite and lies from `least` to `most`."""
    if not (least <= value <= most and math.isfinite(value)):
        limits = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be finite and {limits}, got {value}.")

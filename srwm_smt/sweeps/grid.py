"""From axes to cells, each with the overrides and the folder name of one run."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.errors import InputError

Axes = Mapping[str, Iterable[Any] | Mapping[str, Mapping[str, Any]]]
"""A field's values, or under any name, labelled sets of overrides that change together."""

_LONGEST_NAME = 120


class Cell(NamedTuple):
    """`labels` has the cell's value on each axis, and its seed last."""

    folder: str
    labels: dict[str, Any]
    overrides: dict[str, Any]

    def config(self, base: ConfigDict) -> ConfigDict:
        """A copy of `base`, with the overrides."""
        return configs.copied(base, self.overrides)


def cells(config: ConfigDict, over: Axes, tune: Axes, seeds: Sequence[Any]) -> list[Cell]:
    """Every combination, with the seed changing fastest."""
    axes = [*over.items(), *tune.items(), ("seed", seeds)]
    _check_once([name for name, _ in axes], "is an axis twice (seeds make the axis `seed`)")
    found = []
    for points in itertools.product(*(_points(configs.flatten(config), *axis) for axis in axes)):
        changes = [change for _, overrides in points for change in overrides.items()]
        _check_once([name for name, _ in changes], "is set by two axes")
        labels = {name: label for (name, _), (label, _) in zip(axes, points, strict=True)}
        found.append(Cell(_folder_name(labels), labels, dict(changes)))
    return found


def _points(fields: Mapping[str, Any], name: str, values: Any) -> list[tuple[Any, Any]]:
    """Each point's label and overrides."""
    if isinstance(values, Mapping):
        points = list(values.items())
        if not all(isinstance(overrides, Mapping) for _, overrides in points):
            raise InputError(f"Each label of the axis {name} must map to a dict of overrides.")
    elif isinstance(values, str) or not isinstance(values, Iterable):
        raise InputError(f"The axis {name} must be a list of values, got {values!r}.")
    else:
        # Parsed first, so that 1e-3 and 0.001 are one cell.
        points = [(x, {name: x}) for x in (configs.parsed(fields, name, y) for y in values)]
    if not points:
        raise InputError(f"The axis {name} has no values.")
    _check_once([str(label) for label, _ in points], f"is on the axis {name} twice")
    return points


def _check_once(names: Sequence[str], problem: str) -> None:
    for i, name in enumerate(names):
        if name in names[:i]:
            raise InputError(f"{name!r} {problem}.")


def _folder_name(labels: Mapping[str, Any]) -> str:
    """Readable where that is safe on any file system, and the same for any order of the axes."""
    pairs = sorted(labels.items(), key=lambda pair: (pair[0] == "seed", pair[0]))
    safe = ",".join(
        "=".join(re.sub(r"[^a-z0-9._+-]", "_", str(x).lower()) for x in p) for p in pairs
    )
    if len(safe) <= _LONGEST_NAME and safe == ",".join(f"{name}={x}" for name, x in pairs):
        return safe
    return f"{safe[:_LONGEST_NAME]},{hashlib.sha256(ascii(pairs).encode()).hexdigest()[:8]}"

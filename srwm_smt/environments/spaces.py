"""Gymnasium's observations as an agent reads them, and their space as text for a config."""

import functools
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from srwm_smt.errors import InputError

_LEAST_PICTURE_SIDE = 16


def action_count(space: Any, name: str) -> int:
    """The size of the action space of the environment `name`, which must be discrete."""
    if not isinstance(space, spaces.Discrete):
        raise InputError(f"env.name must have discrete actions; {name} has {space}.")
    return int(space.n)


def is_picture(space: Any) -> bool:
    """Whether a space holds pictures, with their channels first or last."""
    sides = sorted(space.shape or ())
    return space.dtype == np.uint8 and len(sides) == 3 and sides[1] >= _LEAST_PICTURE_SIDE


def channels_last(pictures: np.ndarray) -> np.ndarray:
    """[N, H, W, C] from that or from [N, C, H, W]."""
    is_last = pictures.shape[-1] == min(pictures.shape[1:])
    return pictures if is_last else np.moveaxis(pictures, 1, -1)


def leaves(space: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """The parts that are neither tuples nor dictionaries, each with the keys that lead to it."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(path, space)]
    parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
    return [leaf for name, part in parts for leaf in leaves(part, (*path, name))]


def _at(observation: Any, path: Sequence[Any]) -> Any:
    return functools.reduce(operator.getitem, path, observation)


def has_one_size(space: Any) -> bool:
    """Whether a part is a fixed count of numbers, unlike MiniGrid's mission or a graph."""
    try:
        return spaces.flatdim(space) > 0
    except (NotImplementedError, ValueError):
        return False


def observed(parts: Sequence[Any], observations: Sequence[Any], entries: str) -> np.ndarray:
    """Pictures [N, H, W, C] where the space is one, and otherwise the `parts` as vectors [N, F]."""
    if not parts[0][0] and is_picture(parts[0][1]) and not entries:
        return channels_last(np.stack(observations))
    rows = [
        np.concatenate([spaces.flatten(space, _at(x, path)) for path, space in parts])
        for x in observations
    ]
    vectors = np.array(rows, np.float32)
    return vectors[:, [int(x) for x in entries.split(",")]] if entries else vectors


def described(parts: Sequence[Any]) -> str:
    """`parts` as JSON, or "" if one is of a kind that only its environment knows."""

    def arguments(space: Any) -> Any:
        if isinstance(space, spaces.Discrete):
            return {"nvec": [int(space.n)], "start": [int(space.start)]}
        if isinstance(space, spaces.MultiDiscrete):
            return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        is_array = isinstance(space, spaces.Box | spaces.MultiBinary)
        return is_array and {"shape": space.shape, "dtype": str(space.dtype)}

    found = [[path, arguments(space)] for path, space in parts]
    return json.dumps(found) if all(x for _, x in found) else ""


def rebuilt(description: str) -> list[Any]:
    """Parts that read observations as those which were `described`."""

    def space(found: Mapping[str, Any]) -> Any:
        if "shape" in found:
            return spaces.Box(0, 1, tuple(found["shape"]), found["dtype"])
        if np.size(found["nvec"]) == 1 == np.ndim(found["nvec"]):
            return spaces.Discrete(found["nvec"][0], start=found["start"][0])
        return spaces.MultiDiscrete(found["nvec"], start=found["start"])

    return [(path, space(found)) for path, found in json.loads(description)]


def check(parts: Sequence[Any], observation: Any) -> None:
    """Raises ValueError, LookupError or TypeError unless it has those parts."""
    for path, space in parts:
        x = _at(observation, path)
        fits = np.shape(x) == space.shape if isinstance(space, spaces.Box) else space.contains(x)
        if not fits:
            raise ValueError(f"{x!r:.60} is not in {space}")

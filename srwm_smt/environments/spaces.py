"""Gymnasium's observations as an agent reads them, and their space as text for a config."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from srwm_smt.environments.interface import channels_last, is_picture


def _parts(space: Any) -> dict[Any, Any] | None:
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves(space: Any, path: tuple[Any, ...] = ()) -> list[tuple[tuple[Any, ...], Any]]:
    """The parts that are neither tuples nor dictionaries, each with the keys that lead to it."""
    if (parts := _parts(space)) is None:
        return [(path, space)]
    return [leaf for name, part in parts.items() for leaf in leaves(part, (*path, name))]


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

    def flat(x: Any, path: Sequence[Any], space: Any) -> Any:
        return flat(x[path[0]], path[1:], space) if path else spaces.flatten(space, x)

    rows = [np.concatenate([flat(x, *part) for part in parts]) for x in observations]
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
        x = observation
        for name in path:
            x = x[name]
        fits = np.shape(x) == space.shape if isinstance(space, spaces.Box) else space.contains(x)
        if not fits:
            raise ValueError(f"{x!r:.60} is not in {space}")

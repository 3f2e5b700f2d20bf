"""Gymnasium's environments as `Environments`."""

import contextlib
import re
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from ml_collections import ConfigDict

from srwm_smt.environments import spaces
from srwm_smt.environments.interface import Episodic
from srwm_smt.errors import InputError, summary

Factory = Callable[[], gymnasium.Env]
FACTORY = "python"
"""The `env.name` of a run whose environments come from a function."""


def _make(section: ConfigDict, factory: Factory | None) -> Any:
    if section.name == FACTORY and not factory:
        raise InputError("This run's environment came from Python. Pass it to `load` as data=.")
    try:
        return factory() if factory else gymnasium.make(section.name)
    except (gymnasium.error.Error, ModuleNotFoundError) as error:
        raise InputError(f"Gymnasium cannot make {section.name!r}: {summary(error)}.") from None


def _parts(env: Any) -> list[Any]:
    """Those of an observation that the agent reads."""
    return [x for x in spaces.leaves(env.observation_space) if spaces.has_one_size(x[1])]


def _sizes(env: Any, section: ConfigDict) -> dict[str, Any]:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"data must return one gymnasium.Env; got a {type(env).__name__}.")
    space, entries = env.observation_space, section.observed
    actions = spaces.action_count(env.action_space, section.name)
    if not (parts := _parts(env)):
        raise InputError(f"The observations of {section.name} must have one size; got {space}.")
    size = sum(gymnasium.spaces.flatdim(part) for _, part in parts)
    if not all(
        re.fullmatch(r" *\d+ *", x) and int(x) < size for x in entries.split(",") if entries
    ):
        raise InputError(f"env.observed must list numbers below {size}; got {entries!r}.")
    shape = [len(entries.split(",")) if entries else size]
    if spaces.is_picture(space) and not entries:
        shape = list(spaces.observed(parts, [space.sample()], "").shape[1:])
    return {"shape": shape, "actions": actions}


def measure(section: ConfigDict, factory: Factory | None = None) -> None:
    """Fills in a config's `env`, so that a run opens and acts without its game."""
    if section.actions:
        return
    with contextlib.closing(_make(section, factory)) as env:
        section.update(_sizes(env, section), space=spaces.described(_parts(env)))
        for path, part in spaces.leaves(env.observation_space):
            if not spaces.has_one_size(part):
                name = "".join(f"[{x!r}]" for x in path)
                warnings.warn(
                    f"Left out observation{name}: a {type(part).__name__} has no one size.",
                    stacklevel=1,
                )


def reader(section: ConfigDict, factory: Factory | None) -> Callable[[Any], np.ndarray]:
    """A list of the environment's own observations → what the agent reads, [N, ...]."""
    if section.space:
        parts = spaces.rebuilt(section.space)
    else:
        with contextlib.closing(_make(section, factory)) as env:
            parts = _parts(env)

    def read(observations: Any) -> np.ndarray:
        try:
            for observation in observations:
                spaces.check(parts, observation)
            return spaces.observed(parts, observations, section.observed)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(
                f"observations must be an array [B, *{list(section.shape)}], or a list of "
                f"{section.name}'s own: for one, pass [observation] ({summary(error)})."
            ) from None

    return read


class Copies(Episodic):
    """`count` copies of one environment, stepped in turn."""

    def __init__(self, section: ConfigDict, factory: Factory | None, count: int, seed: int) -> None:
        super().__init__(count)
        self._envs = envs = [_make(section, factory) for _ in range(count)]
        weakref.finalize(self, lambda: [env.close() for env in envs])
        if len({id(env.unwrapped) for env in envs}) < count:
            raise InputError("data must return a new environment each time it is called.")
        if (found := _sizes(envs[0], section)) != {k: section[k] for k in ("shape", "actions")}:
            raise InputError(
                f"{section.name} has {found}, which is not what the agent was built for."
            )
        seeds = np.random.SeedSequence(seed).generate_state(count).tolist()
        self._unused_seeds = dict(enumerate(seeds))  # Gymnasium takes one at the first reset only.
        self._parts, self._entries = _parts(envs[0]), section.observed
        self._first_action = int(envs[0].action_space.start)

    def _restart(self, places: np.ndarray) -> np.ndarray:
        firsts = [self._envs[i].reset(seed=self._unused_seeds.pop(i, None))[0] for i in places]
        return spaces.observed(self._parts, firsts, self._entries)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        pairs = zip(self._envs, (actions + self._first_action).tolist(), strict=True)
        seen, rewards, *endings, _ = zip(*(env.step(action) for env, action in pairs), strict=True)
        observation = spaces.observed(self._parts, seen, self._entries)
        return observation, np.array(rewards), *np.array(endings, bool)

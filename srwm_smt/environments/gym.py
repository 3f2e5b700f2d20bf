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
from srwm_smt.environments.interface import Environments, Frame, is_picture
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
    space, actions, entries = env.observation_space, env.action_space, section.observed
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise InputError(f"env.name must have discrete actions; {section.name} has {actions}.")
    if not (parts := _parts(env)):
        raise InputError(f"The observations of {section.name} must have one size; got {space}.")
    size = sum(gymnasium.spaces.flatdim(part) for _, part in parts)
    if not all(
        re.fullmatch(r" *\d+ *", x) and int(x) < size for x in entries.split(",") if entries
    ):
        raise InputError(f"env.observed must list numbers below {size}; got {entries!r}.")
    shape = [len(entries.split(",")) if entries else size]
    if is_picture(space) and not entries:
        shape = list(spaces.observed(parts, [space.sample()], "").shape[1:])
    return {"shape": shape, "actions": int(actions.n)}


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


class Copies(Environments):
    """`count` copies of one environment, stepped in turn."""

    def __init__(self, section: ConfigDict, factory: Factory | None, count: int, seed: int) -> None:
        self._envs = envs = [_make(section, factory) for _ in range(count)]
        weakref.finalize(self, lambda: [env.close() for env in envs])
        if len({id(env.unwrapped) for env in envs}) < count:
            raise InputError("data must return a new environment each time it is called.")
        if (found := _sizes(envs[0], section)) != {k: section[k] for k in ("shape", "actions")}:
            raise InputError(
                f"{section.name} has {found}, which is not what the agent was built for."
            )
        self._seeds: list[Any] = np.random.SeedSequence(seed).generate_state(count).tolist()
        self._parts, self._entries = _parts(envs[0]), section.observed
        self._first_action, self._elapsed = (
            int(envs[0].action_space.start),
            np.zeros(count, np.int32),
        )

    def reset(self) -> Frame:
        firsts = [env.reset(seed=x)[0] for env, x in zip(self._envs, self._seeds, strict=True)]
        self._seeds, self._elapsed = [None] * len(firsts), np.zeros_like(self._elapsed)
        observation = spaces.observed(self._parts, firsts, self._entries)
        return Frame(observation, np.zeros(len(firsts), np.float32), self._elapsed)

    def step(self, actions: np.ndarray) -> Frame:
        pairs = zip(self._envs, (actions + self._first_action).tolist(), strict=True)
        seen, rewards, *endings, _ = zip(*(env.step(action) for env, action in pairs), strict=True)
        terminated, truncated = np.array(endings, bool)
        observation = spaces.observed(self._parts, list(seen), self._entries)
        reward, is_cut = np.array(rewards, np.float32), truncated & ~terminated
        last = Frame(observation.copy(), reward, self._elapsed + 1) if is_cut.any() else None
        self.cut_short = last and (is_cut, last)
        for i in np.flatnonzero(terminated | truncated):
            observation[i] = spaces.observed(
                self._parts, [self._envs[i].reset()[0]], self._entries
            )[0]
        self._elapsed = np.where(terminated | truncated, 0, self._elapsed + 1)
        return Frame(observation, reward, self._elapsed)

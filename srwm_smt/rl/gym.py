"""Gymnasium's environments as `Environments`."""

import contextlib
import re
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from ml_collections import ConfigDict

from srwm_smt.errors import InputError, summary
from srwm_smt.rl.environments import Environments, Frame, channels_last, is_picture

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


def _observed(space: gymnasium.Space, observations: list[Any], entries: str) -> np.ndarray:
    """Pictures [N, H, W, C] where the space is one, and otherwise vectors [N, F]."""
    if is_picture(space) and not entries:
        return channels_last(np.stack(observations))
    vectors = np.array([gymnasium.spaces.flatten(space, x) for x in observations], np.float32)
    return vectors[:, [int(x) for x in entries.split(",")]] if entries else vectors


def _sizes(env: Any, section: ConfigDict) -> dict[str, Any]:
    if not isinstance(env, gymnasium.Env):
        raise InputError(f"data must return one gymnasium.Env; got a {type(env).__name__}.")
    space, actions, entries = env.observation_space, env.action_space, section.observed
    if not isinstance(actions, gymnasium.spaces.Discrete):
        raise InputError(f"env.name must have discrete actions; {section.name} has {actions}.")
    if not space.is_np_flattenable:
        raise InputError(f"The observations of {section.name} must have one size; got {space}.")
    size = gymnasium.spaces.flatdim(space)
    if not all(
        re.fullmatch(r" *\d+ *", x) and int(x) < size for x in entries.split(",") if entries
    ):
        raise InputError(f"env.observed must list numbers below {size}; got {entries!r}.")
    shape = _observed(space, [space.sample()], entries).shape[1:]
    return {"shape": list(shape), "actions": int(actions.n)}


def measure(section: ConfigDict, factory: Factory | None = None) -> None:
    """Fills in `shape` and `actions` in a config's `env`, so that a run opens without its game."""
    if not section.actions:
        with contextlib.closing(_make(section, factory)) as env:
            section.update(_sizes(env, section))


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
        self._space, self._entries = envs[0].observation_space, section.observed
        self._first_action, self._elapsed = (
            int(envs[0].action_space.start),
            np.zeros(count, np.int32),
        )

    def reset(self) -> Frame:
        firsts = [env.reset(seed=x)[0] for env, x in zip(self._envs, self._seeds, strict=True)]
        self._seeds, self._elapsed = [None] * len(firsts), np.zeros_like(self._elapsed)
        observation = _observed(self._space, firsts, self._entries)
        return Frame(observation, np.zeros(len(firsts), np.float32), self._elapsed)

    def step(self, actions: np.ndarray) -> Frame:
        pairs = zip(self._envs, (actions + self._first_action).tolist(), strict=True)
        seen, rewards, *endings, _ = zip(*(env.step(action) for env, action in pairs), strict=True)
        terminated, truncated = np.array(endings, bool)
        observation = _observed(self._space, list(seen), self._entries)
        reward, is_cut = np.array(rewards, np.float32), truncated & ~terminated
        last = Frame(observation.copy(), reward, self._elapsed + 1) if is_cut.any() else None
        self.cut_short = last and (is_cut, last)
        for i in np.flatnonzero(terminated | truncated):
            observation[i] = _observed(self._space, [self._envs[i].reset()[0]], self._entries)[0]
        self._elapsed = np.where(terminated | truncated, 0, self._elapsed + 1)
        return Frame(observation, reward, self._elapsed)

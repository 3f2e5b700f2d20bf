"""envpool's tasks as `Environments`. The only module that imports envpool."""

import importlib
import warnings
from types import ModuleType
from typing import Any

import numpy as np

from srwm_smt.environments.interface import Environments, Frame, Spec, channels_last, is_picture
from srwm_smt.errors import InputError, summary, unknown_name

_QT = "sudo apt-get install libqt5core5a libqt5gui5"


def _envpool() -> ModuleType:
    try:
        return importlib.import_module("envpool")
    except ModuleNotFoundError as error:
        raise InputError(
            f"This run needs envpool ({error}). In a checkout of srwm_smt, run: "
            f'pip install ".[rl]". On Linux, ProcGen also needs Qt 5: {_QT}'
        ) from None


def spec(task: str) -> Spec:
    """Raises unless this machine can run the task, and one agent with discrete actions plays it."""
    envpool = _envpool()
    if task not in envpool.list_all_envs():
        raise unknown_name("environment", task, ["procgen", "recall", *envpool.list_all_envs()])
    try:
        found = envpool.make_spec(task)
    except ImportError as error:
        advice = f"It needs Qt 5. Run: {_QT}" if "Qt" in str(error) else f"{summary(error)}."
        raise InputError(f"envpool cannot load {task}. {advice}") from None
    with warnings.catch_warnings(action="ignore"):  # Gymnasium's, about the precision of bounds.
        observations, actions = found.observation_space, found.action_space
    if type(actions).__name__ != "Discrete":
        raise InputError(f"env.name must have discrete actions; {task} has {actions}.")
    if found.config.max_num_players > 1:
        raise InputError(f"env.name must be for one player; {task} is for several players.")
    return Spec(_observed(observations, _blank(observations)).shape[1:], int(actions.n))


def _blank(space: Any) -> Any:
    """A batch of one observation."""
    if hasattr(space, "spaces"):
        return {name: _blank(part) for name, part in space.spaces.items()}
    return np.zeros((1, *space.shape), space.dtype)


def _observed(space: Any, batch: Any) -> np.ndarray:
    """Pictures [N, H, W, C] where the space is one, and otherwise vectors [N, F]."""
    return channels_last(batch) if is_picture(space) else _vectors(space, batch)


def _vectors(space: Any, batch: Any) -> np.ndarray:
    if hasattr(space, "spaces"):
        return np.concatenate([_vectors(x, batch[name]) for name, x in space.spaces.items()], 1)
    if type(space).__name__ == "Discrete":
        batch = batch.reshape(-1, 1) == space.start + np.arange(space.n)
    return batch.reshape(len(batch), -1).astype(np.float32)


class Pool(Environments):
    """`count` copies of a task that `spec` accepts. Make it in the thread that will step it."""

    def __init__(self, task: str, count: int, seed: int, threads: int, **options: Any) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._pool = _envpool().make(
                task, "gymnasium", num_envs=count, seed=seed, num_threads=threads, **options
            )
            self._space = self._pool.observation_space
            self._first_action = int(self._pool.action_space.start)
        self._elapsed = np.zeros(count, np.int32)
        self._bootstraps = "num_levels" not in options  # In ProcGen's protocol, time ends a game.

    def reset(self) -> Frame:
        self._elapsed = np.zeros_like(self._elapsed)
        observation = _observed(self._space, self._pool.reset()[0])
        return Frame(observation, np.zeros(len(observation), np.float32), self._elapsed)

    def step(self, actions: np.ndarray) -> Frame:
        seen, reward, terminated, truncated, _ = self._pool.step(actions + self._first_action)
        observation, ended = _observed(self._space, seen), terminated | truncated
        reward, is_cut = reward.astype(np.float32), truncated & ~terminated & self._bootstraps
        last = Frame(observation.copy(), reward, self._elapsed + 1) if is_cut.any() else None
        self.cut_short = last and (is_cut, last)
        if ended.any():
            # Left alone, envpool shows the last frame, and spends the next action on the reset.
            firsts, _ = self._pool.reset(np.flatnonzero(ended).astype(np.int32))
            observation[ended] = _observed(self._space, firsts)
        self._elapsed = np.where(ended, 0, self._elapsed + 1)
        return Frame(observation, reward, self._elapsed)

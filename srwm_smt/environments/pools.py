"""envpool's tasks as `Environments`. The only module that imports envpool."""

import importlib
import warnings
from types import ModuleType
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector.utils import create_empty_array

from srwm_smt.environments.interface import Episodic, Spec
from srwm_smt.environments.spaces import action_count, channels_last, is_picture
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
        observations, actions = found.observation_space, action_count(found.action_space, task)
    if found.config.max_num_players > 1:
        raise InputError(f"env.name must be for one player; {task} is for several players.")
    return Spec(_observed(observations, create_empty_array(observations)).shape[1:], actions)


def _observed(space: Any, batch: Any) -> np.ndarray:
    """Pictures [N, H, W, C] where the space is one, and otherwise vectors [N, F]."""
    return channels_last(batch) if is_picture(space) else _vectors(space, batch)


def _vectors(space: Any, batch: Any) -> np.ndarray:
    if isinstance(space, Dict):
        return np.concatenate([_vectors(x, batch[name]) for name, x in space.spaces.items()], 1)
    if isinstance(space, Discrete):
        batch = batch.reshape(-1, 1) == space.start + np.arange(space.n)
    return batch.reshape(len(batch), -1).astype(np.float32)


class Pool(Episodic):
    """`count` copies of a task that `spec` accepts. Make it in the thread that will step it."""

    def __init__(self, task: str, count: int, seed: int, threads: int, **options: Any) -> None:
        super().__init__(count)
        with warnings.catch_warnings(action="ignore"):
            self._pool = _envpool().make(
                task, "gymnasium", num_envs=count, seed=seed, num_threads=threads, **options
            )
            self._space = self._pool.observation_space
            self._first_action = int(self._pool.action_space.start)
        self._time_ends_it = "num_levels" in options  # As ProcGen's protocol has it.

    def _restart(self, places: np.ndarray) -> np.ndarray:
        # Left alone, envpool would spend the next action on the reset.
        return _observed(self._space, self._pool.reset(places.astype(np.int32))[0])

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        seen, reward, terminated, truncated, _ = self._pool.step(actions + self._first_action)
        terminated = terminated | (truncated & self._time_ends_it)
        return _observed(self._space, seen), reward, terminated, truncated

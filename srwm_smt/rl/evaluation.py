"""Returns and scores over a fixed number of episodes, for an agent and for trivial baselines."""

import functools
import statistics
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from srwm_smt.environments.interface import Environments, Frame
from srwm_smt.environments.suite import Suite
from srwm_smt.rl.actor import Policy
from srwm_smt.training.parameters import Params

Player = Callable[[Frame], np.ndarray]
"""A frame → actions [N]. It may keep a state, so each batch of environments needs a new one."""


def greedy(policy: Policy, params: Params) -> Player:
    """The agent's likeliest actions."""
    state = None

    def choose(frame: Frame) -> np.ndarray:
        nonlocal state
        state = policy.initial_state(params, len(frame.reward)) if state is None else state
        logits, state = policy(params, frame, state)
        return logits.argmax(-1).astype(np.int32)

    return choose


def _constant(action: int) -> Player:
    return lambda frame: np.full(len(frame.reward), action, np.int32)


def _random(actions: int) -> Player:
    rng = np.random.default_rng(0)
    return lambda frame: rng.integers(actions, size=len(frame.reward), dtype=np.int32)


def episode_returns(
    environments: Environments, player: Player, episodes: int, most_steps: int = 0
) -> np.ndarray:
    """The unclipped returns [episodes], an equal number from each environment to within one.

    Taking the first episodes to end instead would favour short ones. With `most_steps`, play stops
    there, and unfinished episodes count with their return so far.
    """
    frame, step = environments.reset(), 0
    count = len(frame.reward)
    wanted, ended = np.bincount(np.arange(episodes) % count, minlength=count), np.zeros(count, int)
    returns = np.zeros((count, wanted.max()))
    while (ended < wanted).any() and not 0 < most_steps <= step:
        frame, step = environments.step(player(frame)), step + 1
        counting = np.flatnonzero(ended < wanted)
        returns[counting, ended[counting]] += frame.reward[counting]
        ended += frame.elapsed == 0
    return returns[np.arange(wanted.max()) < np.minimum(ended + 1, wanted)[:, None]]


def _mean_and_interval(name: str, returns: list[np.ndarray]) -> dict[str, float | None]:
    pooled = np.concatenate(returns)
    interval = 1.96 * float(pooled.std(ddof=1)) / len(pooled) ** 0.5 if len(pooled) > 1 else None
    return {name: float(pooled.mean()), f"{name}_ci95": interval}


class Evaluation:
    """Plays each game on each range of a split's levels. Seeds depend on nothing but those."""

    def __init__(self, suite: Suite, settings: ConfigDict, split: str) -> None:
        self._suite, self._settings, self._split = suite, settings, split
        self._episodes = settings.valid_episodes if split == "valid" else settings.episodes

    def start(self, game: str, levels: tuple[int, int], count: int) -> Environments:
        """`count` environments of a game."""
        seed = np.random.SeedSequence(zlib.crc32(f"{self._split} {game} {levels}".encode()))
        return self._suite.start([game] * count, levels, seed)

    def _returns(self, game: str, new_player: Callable[[], Player]) -> list[np.ndarray]:
        count = min(self._settings.envs, self._episodes)
        return [
            episode_returns(
                self.start(game, levels, count),
                new_player(),
                self._episodes,
                self._settings.most_steps,
            )
            for levels in self._suite.level_ranges(self._split)
        ]

    def metrics(self, new_player: Callable[[], Player]) -> dict[str, Any]:
        """The score and each game's return; where a split has several ranges, also for each."""
        returns = {game: self._returns(game, new_player) for game in self._suite.games}
        metrics: dict[str, Any] = {}
        scores = []
        for game, ranges in returns.items():
            metrics |= _mean_and_interval(f"{game}/return", ranges)
            scores.append([self._suite.score(game, float(x.mean())) for x in ranges])
            for i, x in enumerate(ranges if len(ranges) > 1 else (), 1):
                metrics[f"{game}/return_{i}"] = float(x.mean())
        by_range = np.mean(scores, axis=0).tolist()
        metrics |= {f"score_{i}": x for i, x in enumerate(by_range, 1) if len(by_range) > 1}
        return {"score": statistics.fmean(by_range), **metrics}

    def baselines(self) -> dict[str, Any]:
        """The returns of random actions, and of the best constant action on this split."""
        metrics: dict[str, Any] = {}
        actions = self._suite.spec.actions
        for game in self._suite.games:
            random = self._returns(game, lambda: _random(actions))
            each = [self._returns(game, functools.partial(_constant, a)) for a in range(actions)]
            best = max(each, key=lambda returns: np.concatenate(returns).mean())
            metrics |= _mean_and_interval(f"{game}/random_return", random)
            metrics |= _mean_and_interval(f"{game}/constant_return", best)
        return metrics

"""The games that a config's `env` section names: how to start them, and how to score them."""

from collections.abc import Sequence

import numpy as np
from ml_collections import ConfigDict

from srwm_smt.environments import gym, pools, procgen, recall
from srwm_smt.environments.interface import Environments, Joined, Spec

# Leaves envpool room to add to the seed, which it holds as a 32-bit integer.
_SEEDS = 2**30


class Suite:
    """ProcGen's games, or as one game the recall task or a task of envpool or Gymnasium."""

    def __init__(self, env: ConfigDict, factory: gym.Factory | None = None) -> None:
        self._env, self._factory, self.has_levels = env, factory, env.name == "procgen"
        self.games: list[str] = env.games.split(",") if self.has_levels else [env.name]
        if env.name == "recall":
            self.spec = recall.spec(env.cues)
        elif env.library == "gymnasium":
            self.spec = Spec(tuple(env.shape), env.actions)
        else:
            self.spec = pools.spec(self._task(self.games[0]))

    def _task(self, game: str) -> str:
        return procgen.task_name(game, self._env.mode) if self.has_levels else game

    def level_ranges(self, split: str) -> list[tuple[int, int]]:
        """The first level and the count of each range of "train", "valid" or "test"."""
        if split == "train" or not self.has_levels:
            return [(0, self._env.levels)]
        return [(first, procgen.SPLIT_LEVELS) for first in procgen.FIRST_LEVELS[split]]

    def start(
        self, games: Sequence[str], levels: tuple[int, int], seed: np.random.SeedSequence
    ) -> Environments:
        """An environment for each entry of `games`, from a pool for each distinct one."""
        places = {game: np.flatnonzero(np.array(games) == game) for game in games}
        seeds = seed.generate_state(len(places)) % _SEEDS
        parts = [
            self._pool(game, len(places[game]), levels, int(own))
            for game, own in zip(places, seeds, strict=True)
        ]
        return Joined(parts, list(places.values())) if len(parts) > 1 else parts[0]

    def _pool(self, game: str, count: int, levels: tuple[int, int], seed: int) -> Environments:
        env = self._env
        if env.name == "recall":
            return recall.Recall(count, seed, env.cues, env.least_delay, env.most_delay)
        if env.library == "gymnasium":
            return gym.Copies(env, self._factory, count, seed)
        options = {"start_level": levels[0], "num_levels": levels[1], "channel_first": False}
        options = options if self.has_levels else {}
        return pools.Pool(self._task(game), count, seed, env.threads, **options)

    def score(self, game: str, mean_return: float) -> float:
        """ProcGen's normalised score, the percentage of cues recalled, or the return itself."""
        if self.has_levels:
            return procgen.score(game, self._env.mode, mean_return)
        return 100 * mean_return if self._env.name == "recall" else mean_return

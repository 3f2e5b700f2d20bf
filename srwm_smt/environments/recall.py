"""A task that only memory solves: name a cue that was shown many steps ago."""

import numpy as np

from srwm_smt.environments.interface import Environments, Frame, Spec


def spec(cues: int) -> Spec:
    """An observation is the one-hot cue, and a flag that asks for it. Each cue has one action."""
    return Spec((cues + 1,), cues)


class Recall(Environments):
    """The cue, then `least_delay` to `most_delay` blank frames, then the question.

    The action taken at the question ends the episode, and earns 1 if it names the cue.
    """

    def __init__(self, count: int, seed: int, cues: int, least_delay: int, most_delay: int) -> None:
        self._rng, self._cues = np.random.default_rng(seed), cues
        self._delays = least_delay, most_delay + 1
        self._cue, self._asks_at, self._elapsed = np.zeros((3, count), np.int32)

    def reset(self) -> Frame:
        everyone = np.ones(len(self._cue), bool)
        return self._frame(everyone, np.zeros(len(everyone)))

    def step(self, actions: np.ndarray) -> Frame:
        answered = self._elapsed == self._asks_at
        self._elapsed += 1
        return self._frame(answered, answered & (actions == self._cue))

    def _frame(self, starting: np.ndarray, reward: np.ndarray) -> Frame:
        self._cue[starting] = self._rng.integers(self._cues, size=starting.sum())
        self._asks_at[starting] = 1 + self._rng.integers(*self._delays, size=starting.sum())
        self._elapsed[starting] = 0
        observation = np.zeros((len(starting), self._cues + 1), np.float32)
        observation[starting, self._cue[starting]] = 1
        observation[:, -1] = self._elapsed == self._asks_at
        return Frame(observation, reward.astype(np.float32), self._elapsed.copy())

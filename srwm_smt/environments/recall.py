"""A task that only memory solves: name a cue that was shown many steps ago."""

import numpy as np

from srwm_smt.environments.interface import Episodic, Spec


def spec(cues: int) -> Spec:
    """An observation is the one-hot cue, and a flag that asks for it. Each cue has one action."""
    return Spec((cues + 1,), cues)


class Recall(Episodic):
    """The cue, then `least_delay` to `most_delay` blank frames, then the question.

    The action taken at the question ends the episode, and earns 1 if it names the cue.
    """

    def __init__(self, count: int, seed: int, cues: int, least_delay: int, most_delay: int) -> None:
        super().__init__(count)
        self._rng, self._cues = np.random.default_rng(seed), cues
        self._delays = least_delay, most_delay + 1
        self._cue, self._asks_at = np.zeros((2, count), np.int32)

    def _restart(self, places: np.ndarray) -> np.ndarray:
        self._cue[places] = self._rng.integers(self._cues, size=len(places))
        self._asks_at[places] = 1 + self._rng.integers(*self._delays, size=len(places))
        return (self._cue[places, None] == np.arange(self._cues + 1)).astype(np.float32)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        observation = np.zeros((len(actions), self._cues + 1), np.float32)
        observation[:, -1] = self._elapsed + 1 == self._asks_at
        answered = self._elapsed == self._asks_at
        return observation, answered & (actions == self._cue), answered, np.zeros_like(answered)

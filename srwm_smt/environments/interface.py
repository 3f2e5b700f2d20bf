"""The interface of a batch of environments, the count of its steps, and a batch of batches."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Spec(NamedTuple):
    """An observation is a picture, uint8 [H, W, C], or a float32 vector [F]."""

    shape: tuple[int, ...]
    actions: int

    @property
    def is_picture(self) -> bool:
        return len(self.shape) == 3


class Frame(NamedTuple):
    """What N environments show.

    Attributes:
        observation: [N, ...].
        reward: float32 [N], for the action that led here. At an episode's first frame that was
            the last action of the episode before.
        elapsed: int32 [N], actions taken in this episode; 0 at its first frame.
    """

    observation: Any
    reward: Any
    elapsed: Any


class Environments(abc.ABC):
    """N environments in step. One whose episode ends shows the next episode's first frame."""

    cut_short: "tuple[np.ndarray, Frame] | None" = None
    """If time limits ended episodes in the last step: [N] bool, and the frames they ended on."""

    @abc.abstractmethod
    def reset(self) -> Frame:
        """Starts an episode in each."""

    @abc.abstractmethod
    def step(self, actions: np.ndarray) -> Frame:
        """Takes `actions` [N]."""


class Episodic(Environments):
    """Counts each episode's steps, and starts the next as it ends. A subclass plays the game."""

    def __init__(self, count: int) -> None:
        self._elapsed = np.zeros(count, np.int32)

    @abc.abstractmethod
    def _restart(self, places: np.ndarray) -> np.ndarray:
        """Starts an episode in each of the environments `places`, and returns what they show."""

    @abc.abstractmethod
    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, ...]:
        """Observations, rewards, terminated and truncated, [N, ...] each, as in Gymnasium."""

    def reset(self) -> Frame:
        self._elapsed = np.zeros_like(self._elapsed)
        observation = self._restart(np.arange(len(self._elapsed)))
        return Frame(observation, np.zeros(len(observation), np.float32), self._elapsed)

    def step(self, actions: np.ndarray) -> Frame:
        observation, reward, terminated, truncated = self._advance(actions)
        reward, elapsed = reward.astype(np.float32), self._elapsed + 1
        ended, is_cut = terminated | truncated, truncated & ~terminated
        last = Frame(observation.copy(), reward, elapsed) if is_cut.any() else None
        self.cut_short = last and (is_cut, last)
        if ended.any():
            observation[ended] = self._restart(np.flatnonzero(ended))
        self._elapsed = np.where(ended, 0, elapsed)
        return Frame(observation, reward, self._elapsed)


class Joined(Environments):
    """Batches of environments as one. `places[i]` says which of the N belong to `parts[i]`."""

    def __init__(self, parts: Sequence[Environments], places: Sequence[np.ndarray]) -> None:
        self._parts, self._places = parts, places
        self._order = np.argsort(np.concatenate(places))

    def reset(self) -> Frame:
        return self._join([part.reset() for part in self._parts])

    def step(self, actions: np.ndarray) -> Frame:
        pairs = zip(self._parts, self._places, strict=True)
        return self._join([part.step(actions[places]) for part, places in pairs])

    def _join(self, frames: list[Frame]) -> Frame:
        return Frame(*(np.concatenate(field)[self._order] for field in zip(*frames, strict=True)))

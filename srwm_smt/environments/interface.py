"""The interface of a batch of environments, and a batch made of several."""

import abc
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_LEAST_PICTURE_SIDE = 16


class Spec(NamedTuple):
    """An observation is a picture, uint8 [H, W, C], or a float32 vector [F]."""

    shape: tuple[int, ...]
    actions: int

    @property
    def is_picture(self) -> bool:
        return len(self.shape) == 3


def is_picture(space: Any) -> bool:
    """Whether a Gymnasium space holds pictures, with their channels first or last."""
    sides = sorted(space.shape or ())
    return space.dtype == np.uint8 and len(sides) == 3 and sides[1] >= _LEAST_PICTURE_SIDE


def channels_last(pictures: np.ndarray) -> np.ndarray:
    """[N, H, W, C] from that or from [N, C, H, W]."""
    is_last = pictures.shape[-1] == min(pictures.shape[1:])
    return pictures if is_last else np.moveaxis(pictures, 1, -1)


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

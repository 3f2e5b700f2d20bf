"""Where the loop gets its batches, and the usual source: threads that draw ahead of the device."""

import abc
import collections
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from srwm_smt.training.parameters import Params

_AHEAD = 4


class Batches(abc.ABC):
    """The batches of one launch of a phase."""

    @abc.abstractmethod
    def next(self, params: Params) -> Any:
        """A pytree of [B, ...] on the devices. The step that reads it overwrites `params`."""

    def metrics(self) -> dict[str, float]:
        """Metrics of the batches since the last call."""
        return {}

    @abc.abstractmethod
    def close(self) -> None:
        """Stops all threads."""


class InOrder(Batches):
    """`draw(step)` for each step, in the caller's thread, while the device runs the step before."""

    def __init__(self, draw: Callable[[int], Any], steps: Iterable[int]) -> None:
        self._batches = map(draw, steps)

    def next(self, params: Params) -> Any:
        return next(self._batches)

    def close(self) -> None:
        pass


class Prefetched(Batches):
    """`draw(step)` for each step in order, while threads draw the next few."""

    def __init__(self, draw: Callable[[int], Any], steps: Iterable[int]) -> None:
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="draw")
        self._later = (self._pool.submit(draw, step) for step in steps)
        self._pending: collections.deque[Future[Any]] = collections.deque()

    def next(self, params: Params) -> Any:
        self._pending.extend(itertools.islice(self._later, _AHEAD + 1 - len(self._pending)))
        return self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

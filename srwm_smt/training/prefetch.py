"""Draws batches ahead of the device."""

import collections
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_AHEAD = 4


def prefetched(draw: Callable[[int], Any], steps: Iterable[int]) -> Generator[Any, None, None]:
    """Yields `draw(step)` in order, while threads draw the next few. Close it when done."""
    pending: collections.deque[Future[Any]] = collections.deque()
    with ThreadPoolExecutor(_AHEAD, thread_name_prefix="draw") as pool:
        for step in steps:
            pending.append(pool.submit(draw, step))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()

"""Feeds the learner from actors in threads, on a schedule that the machine's speed cannot change.

In a round every environment plays one unroll. The unrolls form one queue, and the learner
takes its batches from the front. A round starts `lag` updates before the first batch that needs
it, with the parameters of that moment. So the queue is bounded, and so is the policy lag.

Each host has actors and a queue of its own, which fills its shard of every batch.
"""

import collections
import functools
import queue
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from srwm_smt.environments.suite import Suite
from srwm_smt.rl.actor import Actor, Played, Policy
from srwm_smt.training import mesh
from srwm_smt.training.batches import Batches
from srwm_smt.training.parameters import Params


class _Thread:
    """Makes an actor, and plays an unroll for each set of parameters that it is sent."""

    def __init__(self, name: str, make: Callable[[], Actor], length: int, timeout: float) -> None:
        self._timeout, self._stopped = timeout, False
        self._requests: queue.SimpleQueue[Params] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[Played | BaseException] = queue.SimpleQueue()
        # A daemon, so that an environment that never answers cannot keep the process alive.
        self._thread = threading.Thread(None, self._work, name, (make, length), daemon=True)
        self._thread.start()

    def _work(self, make: Callable[[], Actor], length: int) -> None:
        try:
            actor = make()
            for params in iter(self._requests.get, {}):
                if not self._stopped:
                    self._results.put(actor.play(params, length))
        except BaseException as error:
            error.add_note(f"This stopped {self._thread.name}.")
            self._results.put(error)

    def send(self, params: Params) -> None:
        self._requests.put(params)

    def receive(self) -> Played:
        try:
            result = self._results.get(timeout=self._timeout)
        except queue.Empty:
            waited, self._timeout = self._timeout, 0  # Or `stop` would wait as long again.
            raise TimeoutError(
                f"{self._thread.name} gave no unroll in {waited:g} s (actors.timeout_seconds)."
            ) from None
        if isinstance(result, BaseException):
            raise result
        return result

    def stop(self) -> None:
        self._stopped = True
        self._requests.put({})
        self._thread.join(self._timeout)


class Collector(Batches):
    """The batches of `steps` updates. Environment i plays game i modulo the number of games."""

    def __init__(
        self,
        config: ConfigDict,
        suite: Suite,
        policy: Policy,
        seed: np.random.SeedSequence,
        steps: int,
    ) -> None:
        actors, (levels,) = config.actors, suite.level_ranges("train")
        self._envs, self._lag, self._length = actors.envs, actors.lag, config.train.unroll
        self._batch_size, self._steps = config.train.batch_size // jax.process_count(), steps
        first = jax.process_index() * actors.threads
        self._games = np.resize(suite.games, actors.envs).reshape(actors.threads, -1).tolist()

        def make(games: list[str], seed: np.random.SeedSequence) -> Actor:
            own, theirs = seed.spawn(2)
            return Actor(suite.start(games, levels, theirs), policy, np.random.default_rng(own))

        self._threads = [
            _Thread(
                f"actor {i}",
                functools.partial(make, self._games[i], own),
                self._length,
                actors.timeout_seconds,
            )
            for i, own in enumerate(seed.spawn(first + actors.threads)[first:])
        ]
        self._taken = self._rounds = 0
        self._queue: collections.deque[Any] = collections.deque()
        self._tally = _Tally()

    def next(self, params: Params) -> Any:
        self._taken += 1
        wanted = min(self._taken + self._lag, self._steps) * self._batch_size
        if rounds := -(-wanted // self._envs) - self._rounds:
            self._start_rounds(params, rounds)
        start = time.perf_counter()
        while len(self._queue) < self._batch_size:
            self._receive_round()
        self._tally.waited += time.perf_counter() - start
        self._tally.frames += self._batch_size * self._length * jax.process_count()
        rows = [self._queue.popleft() for _ in range(self._batch_size)]
        return mesh.shard_batch(jax.tree.map(lambda *leaves: np.stack(leaves), *rows))

    def _start_rounds(self, params: Params, count: int) -> None:
        devices = jax.local_devices()[: len(self._threads)]
        copies = [mesh.on_one_device(_copied(params), device) for device in devices]
        for i, thread in enumerate(self._threads):
            for _ in range(count):
                thread.send(copies[i % len(copies)])
        self._rounds += count

    def _receive_round(self) -> None:
        for thread, games in zip(self._threads, self._games, strict=True):
            played = thread.receive()
            leaves, structure = jax.tree.flatten(played.unroll)
            self._queue += [jax.tree.unflatten(structure, x) for x in zip(*leaves, strict=True)]
            for place, value in played.returns:
                self._tally.returns[games[place]].append(value)
            for name, seconds in played.seconds.items():
                self._tally.actors[name] += seconds / len(self._threads)

    def metrics(self) -> dict[str, float]:
        tally, self._tally = self._tally, _Tally()
        return tally.metrics()

    def close(self) -> None:
        for thread in self._threads:
            thread.stop()


@jax.jit
def _copied(params: Params) -> Params:
    return jax.tree.map(lambda x: x.copy(), params)


class _Tally:
    """Totals since the last line of metrics."""

    def __init__(self) -> None:
        self.start, self.frames, self.waited = time.perf_counter(), 0, 0.0
        self.actors: dict[str, float] = collections.defaultdict(float)
        self.returns: dict[str, list[float]] = collections.defaultdict(list)

    def metrics(self) -> dict[str, float]:
        seconds = time.perf_counter() - self.start
        return {
            "frames_per_second": self.frames / seconds,
            "learner_waiting_share": self.waited / seconds,
            **{f"actor_{name}_share": spent / seconds for name, spent in self.actors.items()},
            **{f"{game}/return": statistics.fmean(x) for game, x in self.returns.items()},
        }

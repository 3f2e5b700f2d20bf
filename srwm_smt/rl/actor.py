"""One actor: a batch of environments that an agent plays, an unroll at a time."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from srwm_smt.environments.interface import Environments, Frame
from srwm_smt.rl.agent import Agent
from srwm_smt.rl.impala import Unroll
from srwm_smt.training.parameters import Params


class Policy:
    """An agent's compiled step. States stay on the device of the parameters."""

    def __init__(self, rebuild: Callable[[Params], Agent]) -> None:
        def step(params: Params, frame: Frame, state: Any) -> tuple[jax.Array, jax.Array, Any]:
            observation, reward, elapsed = (x[:, None] for x in frame)
            logits, values, state = rebuild(params)(observation, reward, elapsed, state)
            return logits[:, 0], values[:, 0], state

        self._rebuild, self.step = rebuild, jax.jit(step)

    def initial_state(self, params: Params, count: int) -> Any:
        """A pytree of [count, ...]."""
        state = self._rebuild(params).initial_state(count)
        return jax.device_put(state, next(iter(params.values())).sharding)

    def __call__(self, params: Params, frame: Frame, state: Any) -> tuple[np.ndarray, Any]:
        """The logits [N, actions] on the host, and the new state."""
        logits, _, state = self.step(params, frame, state)
        return np.asarray(logits), state


class Played(NamedTuple):
    """An unroll on the host, and what to log about it.

    Attributes:
        returns: each episode that ended in it, as (environment, unclipped return).
        seconds: spent on "inference" and on "environments".
    """

    unroll: Unroll
    returns: list[tuple[int, float]]
    seconds: dict[str, float]


class Actor:
    """Carries the frame and the agent's state from each unroll to the next."""

    def __init__(
        self, environments: Environments, policy: Policy, rng: np.random.Generator
    ) -> None:
        self._environments, self._policy, self._rng = environments, policy, rng
        self._frame, self._state = environments.reset(), None
        self._returns = np.zeros(len(self._frame.reward))

    def play(self, params: Params, length: int) -> Played:
        """`length` steps, with actions sampled from the policy."""
        if self._state is None:
            self._state = self._policy.initial_state(params, len(self._returns))
        first_state, frames, choices = jax.device_get(self._state), [self._frame], []
        returns: list[tuple[int, float]] = []
        seconds: dict[str, float] = collections.defaultdict(float)
        for _ in range(length):
            start = time.perf_counter()
            logits, self._state = self._policy(params, self._frame, self._state)
            actions = np.argmax(logits + self._rng.gumbel(size=logits.shape), -1).astype(np.int32)
            chosen = time.perf_counter()
            self._frame = self._environments.step(actions)
            seconds["inference"] += chosen - start
            seconds["environments"] += time.perf_counter() - chosen
            frames.append(self._frame)
            choices.append((actions, logits, self._cut_values(params)))
            self._returns += self._frame.reward
            ended = np.flatnonzero(self._frame.elapsed == 0)
            returns += zip(ended.tolist(), self._returns[ended].tolist(), strict=True)
            self._returns[ended] = 0
        actions, logits, cut_values = stacked(choices)
        unroll = Unroll(stacked(frames), actions, logits, first_state, cut_values)
        return Played(unroll, returns, seconds)

    def _cut_values(self, params: Params) -> np.ndarray:
        if not self._environments.cut_short:
            return np.zeros(len(self._returns), np.float32)
        is_cut, last = self._environments.cut_short
        return np.where(is_cut, self._policy.step(params, last, self._state)[1], 0)


def stacked(steps: list[Any]) -> Any:
    """T pytrees of [N, ...] → one of [N, T, ...]."""
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis=1), *steps)

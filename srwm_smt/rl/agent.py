"""The agent of Irie et al. (2022): an encoder, a core, and heads for the policy and the value."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt import ops
from srwm_smt.environments.interface import Spec
from srwm_smt.nn.basic import linear
from srwm_smt.nn.core import Writes
from srwm_smt.nn.cores import make_core
from srwm_smt.rl.encoders import PictureEncoder, VectorEncoder


class Agent(nnx.Module):
    """The feedforward agent has no core, and the LSTM is one layer that reads the features itself.

    Any other core follows a linear map to `model.width`.
    """

    def __init__(self, config: ConfigDict, spec: Spec, rngs: nnx.Rngs) -> None:
        model, name = config.model, config.core.name
        shared: dict[str, Any] = {"dtype": jnp.dtype(config.dtype), "rngs": rngs}
        self.reset_every, self.truncate = model.reset_every, model.truncate
        self.encoder = (
            PictureEncoder(spec.shape, model.features, **config.vision, **shared)
            if spec.is_picture
            else VectorEncoder(spec.shape[0], model.features, **shared)
        )
        inputs = model.features + 1
        settings = {key: value for key, value in config.core.items() if key != "name"}
        own_shape = {
            "feedforward": (inputs, {"layers": 0}),
            "lstm": (model.lstm_width, {"layers": 1, "input_width": inputs}),
        }
        width, changes = own_shape.get(name, (model.width, {}))
        self.project = None if name in own_shape else linear(inputs, width, **shared)
        self.core = make_core(name, width, **settings | changes | shared)
        self.policy = linear(width, spec.actions, dtype=jnp.float32, rngs=rngs)
        self.value = linear(width, 1, dtype=jnp.float32, rngs=rngs)

    def initial_state(self, batch_size: int) -> Any:
        """The core's state: a pytree of [B, ...]."""
        return self.core.initial_state(batch_size)

    def __call__(
        self, observations: jax.Array, rewards: jax.Array, elapsed: jax.Array, state: Any = None
    ) -> tuple[jax.Array, jax.Array, Any]:
        """Returns logits [B, T, actions], values [B, T] and the new state.

        Args:
            observations: uint8 pictures [B, T, H, W, C], or vectors [B, T, F].
            rewards: [B, T], each for the action before its observation.
            elapsed: [B, T], the actions taken in the episode so far. At 0 the memory resets.
            state: what the previous call returned. None means the initial state.
        """
        state = self.initial_state(len(rewards)) if state is None else state
        inputs = self._core_inputs(observations, rewards, elapsed)
        core = self._truncated if self.truncate else self.core
        h, state = core(inputs, state, self._resets(elapsed))
        return self.policy(h), self.value(h)[..., 0], state

    def inspect(
        self, observations: jax.Array, rewards: jax.Array, elapsed: jax.Array, state: Any = None
    ) -> Writes | None:
        """As `Core.inspect`, for a call with these arguments."""
        inputs = self._core_inputs(observations, rewards, elapsed)
        return self.core.inspect(inputs, state, self._resets(elapsed))

    def _resets(self, elapsed: jax.Array) -> jax.Array:
        return (elapsed % self.reset_every if self.reset_every else elapsed) == 0

    def _core_inputs(
        self, observations: jax.Array, rewards: jax.Array, elapsed: jax.Array
    ) -> jax.Array:
        features = self.encoder(observations.reshape(-1, *observations.shape[2:]))
        # The reward at a first frame belongs to the episode before.
        reward = jnp.where(elapsed > 0, jnp.clip(rewards, -1, 1), 0).astype(features.dtype)
        inputs = jnp.concatenate([features.reshape(*reward.shape, -1), reward[..., None]], -1)
        return inputs if self.project is None else self.project(inputs)

    def _truncated(self, inputs: jax.Array, state: Any, reset: jax.Array) -> tuple[jax.Array, Any]:
        def step(state: Any, now: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
            h, state = self.core(now[0][:, None], state, now[1][:, None])
            return state, h[:, 0]

        return ops.unroll(step, state, (inputs, reset), truncate=self.truncate)

"""Sampling from the deployed RNN."""

from typing import Any

import jax
import jax.numpy as jnp

from srwm_smt.smt.networks import RNN


def generate(
    rnn: RNN,
    prompt: jax.Array,
    key: jax.Array,
    temperature: jax.Array,
    *,
    length: int,
    top_k: int,
    forced: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    """Reads `prompt` [B, T, ...] from the initial state, then samples [B, length, ...].

    Temperature 0 is greedy, and `top_k` 0 keeps every token. `forced` has tokens and a mask,
    each [B, length]: where the mask holds, those stand in for the samples.
    """

    def step(carry: tuple, given: Any) -> tuple[tuple, jax.Array]:
        predictions, state, key = carry
        key, now = jax.random.split(key)
        drawn = rnn.head.sample(predictions[:, -1], now, temperature, top_k)
        drawn = drawn if given is None else jnp.where(given[1], given[0], drawn)
        return (*rnn(drawn[:, None], state), key), drawn

    features, state = rnn.core(rnn.embed(prompt))
    by_time = jax.tree.map(jnp.transpose, forced)
    _, drawn = jax.lax.scan(step, (rnn.head(features[:, -1:]), state, key), by_time, length)
    return drawn.swapaxes(0, 1)

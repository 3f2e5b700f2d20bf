"""Sampling from the deployed RNN."""

import jax

from srwm_smt.smt.networks import RNN


def generate(
    rnn: RNN, prompt: jax.Array, key: jax.Array, temperature: jax.Array, *, length: int, top_k: int
) -> jax.Array:
    """Reads `prompt` [B, T, ...] from the initial state, then samples [B, length, ...].

    Temperature 0 is greedy, and `top_k` 0 keeps every token.
    """

    def step(carry: tuple, key: jax.Array) -> tuple[tuple, jax.Array]:
        predictions, state = carry
        drawn = rnn.head.sample(predictions[:, -1], key, temperature, top_k)
        return rnn(drawn[:, None], state), drawn

    predictions, state = rnn(prompt)
    _, drawn = jax.lax.scan(step, (predictions[:, -1:], state), jax.random.split(key, length))
    return drawn.swapaxes(0, 1)

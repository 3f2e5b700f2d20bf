"""Trains a plain GRU on retrieval over 32 steps by SMT and DMT, with no gradient through time."""

import json
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from srwm_smt import bench, smt

LENGTH, SYMBOLS, WIDTH = 32, 17, 32


def retrieval(rng: np.random.Generator, count: int) -> smt.Sequences:
    """A 0 marks a symbol in the first half, and a last 0 asks for it."""
    inputs = rng.integers(1, SYMBOLS, (count, LENGTH))
    rows, where = np.arange(count), rng.integers(1, LENGTH // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    real, is_last = np.ones(inputs.shape, bool), np.arange(LENGTH) == LENGTH - 1
    return smt.Sequences(inputs, inputs[rows, where, None] * real, real, real & is_last)


def train(loss: Callable, networks: Any, rng: np.random.Generator, steps: int) -> Any:
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 20, steps)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, b2=0.95, weight_decay=0.3))

    @jax.jit
    def update(networks: Any, state: optax.OptState, batch: smt.Sequences, step: int) -> tuple:
        gradients = jax.grad(loss)(networks, batch, jax.random.key(step))
        changes, state = adam.update(gradients, state, networks)
        return optax.apply_updates(networks, changes), state

    state = adam.init(networks)
    for step in range(steps):
        networks, state = update(networks, state, retrieval(rng, 32), step)
    return networks


def main(cell_class: Callable = nnx.GRUCell, seed: int = 0) -> dict[str, float]:
    rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)
    embed = nnx.Embed(SYMBOLS, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
    rnn = embed, cell_class(WIDTH, WIDTH, rngs=rngs)
    like = rnn[1].initialize_carry((1, WIDTH), rngs)
    tokens = len(jax.tree.leaves(like))  # A memory token for each array of the state.
    teacher = smt.Teacher(
        SYMBOLS, WIDTH, context=LENGTH, memory_tokens=tokens, head_size=64, rngs=rngs
    )

    def on(batch: smt.Sequences, embed: nnx.Embed, cell: Callable) -> tuple:
        """The deployed step, its first memory and its inputs."""
        step = smt.on_memories(lambda state, x: cell(state, x)[0], like)
        return step, jnp.zeros((len(batch.inputs), tokens, WIDTH)), embed(batch.inputs)

    def smt_loss(networks: tuple, batch: smt.Sequences, key: jax.Array) -> jax.Array:
        teacher, rnn = networks
        memories = teacher.encode(batch.inputs)
        cuts = jax.random.randint(key, [3], 0, LENGTH).at[0].set(LENGTH - 1)
        decoder = teacher.decoder_scores(memories[:, cuts], batch, future=LENGTH, times=cuts)
        dynamics = smt.dynamics_loss(*on(batch, *rnn), memories)
        return decoder["loss"] + 0.1 * dynamics + 0.001 * smt.uniformity_loss(memories, key)

    def dmt_loss(rnn: tuple, batch: smt.Sequences, key: jax.Array) -> jax.Array:
        return smt.rollout_loss(*on(batch, *rnn), teacher.encode(batch.inputs), truncate=1)

    teacher, rnn = train(smt_loss, (teacher, rnn), rng, steps=3000)
    rnn = train(dmt_loss, rnn, rng, steps=1000)
    test = retrieval(np.random.default_rng(1234), 4096)
    answers = teacher.read(smt.roll_out(*on(test, *rnn))[:, -1]).argmax(-1)
    return {"test/accuracy": float((answers == test.targets[:, -1]).mean())}


if __name__ == "__main__":
    bench.keep_freed_memory()
    print(json.dumps(main()))

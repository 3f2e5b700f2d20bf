"""Trains a plain GRU by SMT and then DMT in an Optax loop, with no gradient through time.

The task is retrieval over 32 steps: a 0 marks one of 16 symbols, and a last 0 asks for it.

    python experiments/own_cell.py [SEED]
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from srwm_smt import smt

LENGTH, VOCABULARY, TOKENS, WIDTH = 32, 17, 1, 32
SMT_STEPS, DMT_STEPS = 1500, 300


def retrieval(rng, count):
    inputs = rng.integers(1, VOCABULARY, (count, LENGTH))
    rows, where = np.arange(count), rng.integers(1, LENGTH // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    real = np.ones(inputs.shape, bool)
    targets = inputs[rows, where][:, None] * real
    return smt.Sequences(inputs, targets, real, real & (np.arange(LENGTH) == LENGTH - 1))


class GRU(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.cell = nnx.GRUCell(WIDTH, TOKENS * WIDTH, rngs=rngs)

    def __call__(self, state, x):
        return self.cell(state, self.embed(x))[0]


def deployed(gru, count):
    """The GRU as a step on memories [B, K, D], and the memory from which it starts."""
    step = smt.on_memories(gru, like=jnp.zeros((1, TOKENS * WIDTH)))
    return step, jnp.zeros((count, TOKENS, WIDTH))


def smt_loss(networks, batch, key):
    teacher, gru = networks
    memories = teacher.encode(batch.inputs)
    decoder = teacher.decoder_scores(memories, batch, future=1)["loss"]
    dynamics = smt.dynamics_loss(*deployed(gru, len(memories)), batch.inputs, memories)
    return decoder + 0.1 * dynamics + 0.001 * smt.uniformity_loss(memories, key)


def dmt_loss(teacher, gru, batch, key):
    memories = teacher.encode(batch.inputs)
    return smt.rollout_loss(*deployed(gru, len(memories)), batch.inputs, memories, truncate=1)


def train(loss, networks, steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    adam = optax.adamw(schedule, b2=0.95, weight_decay=0.1)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), adam)

    @jax.jit
    def update(networks, state, batch, step):
        gradients = jax.grad(loss)(networks, batch, jax.random.key(step))
        changes, state = optimizer.update(gradients, state, networks)
        return optax.apply_updates(networks, changes), state

    state = optimizer.init(networks)
    for step in range(steps):
        networks, state = update(networks, state, retrieval(rng, 32), step)
    return networks

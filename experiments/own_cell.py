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

LENGTH, VOCABULARY, WIDTH = 32, 17, 32
seed = int(sys.argv[1]) if sys.argv[1:] else 0
rng, rngs = np.random.default_rng(seed), nnx.Rngs(seed)


def retrieval(count):
    inputs = rng.integers(1, VOCABULARY, (count, LENGTH))
    rows, where = np.arange(count), rng.integers(1, LENGTH // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    real = np.ones(inputs.shape, bool)
    targets = inputs[rows, where][:, None] * real
    return smt.Sequences(inputs, targets, real, real & (np.arange(LENGTH) == LENGTH - 1))


class GRU(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(
            VOCABULARY, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.cell = nnx.GRUCell(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, state, x):  # [B, 1, D] and [B] → [B, 1, D]
        return self.cell(state, self.embed(x)[:, None])[0]


def smt_loss(networks, batch, key):
    teacher, gru = networks
    memories = teacher.encode(batch.inputs)
    cuts = jax.random.randint(key, [2], 0, LENGTH).at[0].set(LENGTH - 1)
    decoder = teacher.decoder_scores(memories[:, cuts], batch, future=LENGTH, times=cuts)
    dynamics = smt.dynamics_loss(gru, 0 * memories[:, 0], batch.inputs, memories)
    return decoder["loss"] + DYN * dynamics + UNI * smt.uniformity_loss(memories, key)


def dmt_loss(gru, batch, key):
    memories = teacher.encode(batch.inputs)
    return smt.rollout_loss(gru, 0 * memories[:, 0], batch.inputs, memories, truncate=1)


def train(loss, networks, steps, rate):
    schedule = optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps)
    optimizer = optax.chain(
        optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95, weight_decay=WD)
    )

    @jax.jit
    def update(networks, state, batch, step):
        gradients = jax.grad(loss)(networks, batch, jax.random.key(step))
        changes, state = optimizer.update(gradients, state, networks)
        return optax.apply_updates(networks, changes), state

    state = optimizer.init(networks)
    for step in range(steps):
        networks, state = update(networks, state, retrieval(32), step)
    return networks


import time

DYN, UNI, WD, STEPS, LR = eval(sys.argv[2])


def report(tag):
    test = retrieval(1024)
    m = teacher.encode(test.inputs)
    states = smt.roll_out(gru, jnp.zeros((1024, 1, WIDTH)), test.inputs)
    acc = lambda s: float((teacher.read(s[:, -1]).argmax(-1) == test.targets[:, -1]).mean())
    print(
        sys.argv[1:],
        tag,
        acc(m),
        acc(states),
        float(jnp.square(m - states).mean()),
        float(m.var(0).mean()),
        time.process_time(),
        flush=True,
    )


teacher = smt.Teacher(
    VOCABULARY, WIDTH, context=LENGTH, memory_tokens=1, normalize=jnp.tanh, rngs=rngs
)
teacher, gru = train(smt_loss, (teacher, GRU()), STEPS, LR)
report("smt")
gru = train(dmt_loss, gru, 500, 3e-3)
report("dmt")

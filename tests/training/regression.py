"""A linear regression in two phases: a run with no method in the way."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

from srwm_smt.ops import sharding
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints, loop
from srwm_smt.training.step import Phase

PARAMS = {"a/w": jnp.zeros(4), "b/w": jnp.ones(())}


def draw(rng, batch_size):
    x = rng.normal(size=(batch_size, 4)).astype(np.float32)
    return x, x @ np.float32([1, 2, 3, 4]), rng.random(batch_size) < 0.6


def loss(params, batch, key):
    x, y, mask = batch
    errors = jnp.square(x @ params["a/w"] + params["b/w"] - y + 0.1 * jax.random.normal(key))
    return sharding.batch_mean(errors, mask), {"max_input": x.max()}


FIRST = Phase("first", 4, 8, draw, loss, optax.adam(0.1), eval_every=2)
SECOND = dataclasses.replace(FIRST, name="second", steps=3, trains=lambda name: name == "b/w")
PLAN = loop.Plan(
    [FIRST, SECOND],
    validate=lambda params: {"loss": float(abs(params["b/w"]))},
    seed=0,
    log_every=1,
    checkpoint_seconds=1e9,
)


def train(path, **changes):
    folder = RunFolder.at(path)
    loop.train(dataclasses.replace(PLAN, **changes), PARAMS, folder)
    return checkpoints.read_deployed(folder)

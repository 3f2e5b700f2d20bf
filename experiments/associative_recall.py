"""Multi-query associative recall (Arora et al., 2023), for each fast-weight core.

    python experiments/associative_recall.py
    python experiments/associative_recall.py --cores=gated_deltanet --vocabulary=8192 --length=128

A sequence lists the pairs, then asks for each key once, at a distance drawn from a power law. Only
the answers are scored. Each core tries every rate, and the one best on validation data is tested.
"""

import functools
import json
from typing import Any

import jax
import jax.numpy as jnp
import optax
from absl import app, flags

from srwm_smt import nn

_CORES = {
    "gated_deltanet": nn.GatedDeltaNet,
    "deltanet": nn.DeltaNet,
    "deltanet+convolution": functools.partial(nn.DeltaNet, short_convolution=True),
    "srwm": nn.SRWM,
    "srwm+convolution": functools.partial(nn.SRWM, short_convolution=True),
}
_CHOSEN = flags.DEFINE_list("cores", list(_CORES), "The cores to train.")
_VOCABULARY = flags.DEFINE_integer("vocabulary", 128, "Half are keys and half are values.")
_LENGTH = flags.DEFINE_integer("length", 32, "At least four times the pairs.")
_PAIRS = flags.DEFINE_integer("pairs", 8, "Pairs in a sequence.")
_STEPS = flags.DEFINE_integer("steps", 4000, "Updates.")
_RATES = flags.DEFINE_list("rates", ["0.003", "0.01"], "The peak learning rates to try.")
_SEED = flags.DEFINE_integer("seed", 0, "For the weights and the training data.")
_WIDTH, _HEADS, _BATCH, _HELD_OUT = 64, 4, 32, 1000


def sequence(key: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The tokens [T], and where each pair is asked for and its value, [pairs] each."""
    half, pairs, (a, b, c) = _VOCABULARY.value // 2, _PAIRS.value, jax.random.split(key, 3)
    keys = 1 + jax.random.choice(a, half - 1, (pairs,), replace=False)  # 0 fills the gaps.
    values = half + jax.random.choice(b, half, (pairs,), replace=False)
    law = jnp.arange(1, _LENGTH.value // 2 - pairs + 1) ** -0.99
    asked = 2 * (pairs + jax.random.choice(c, len(law), (pairs,), replace=False, p=law / law.sum()))
    listed = jnp.stack([keys, values], axis=1).ravel()
    return jnp.pad(listed, (0, _LENGTH.value - 2 * pairs)).at[asked].set(keys), asked, values


def accuracies(name: str, rate: float) -> tuple[float, float]:
    """On validation and on test sequences, after training."""
    core = nn.as_functions(_CORES[name], _WIDTH, layers=2, heads=_HEADS, ff_width=_WIDTH)
    core_key, table_key, data_key = jax.random.split(jax.random.key(_SEED.value), 3)
    params = core.init(core_key), jax.random.normal(table_key, (_VOCABULARY.value, _WIDTH))
    peak = optax.warmup_cosine_decay_schedule(0, rate, _STEPS.value // 20, _STEPS.value)
    adam = optax.chain(optax.clip_by_global_norm(1), optax.adamw(peak, b2=0.95, weight_decay=0.01))

    def score(params: Any, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        (weights, table), keys = params, jax.random.split(key, count)
        tokens, asked, values = jax.vmap(sequence)(keys)
        h = jnp.take_along_axis(core.apply(weights, table[tokens])[0], asked[..., None], axis=1)
        logits = jax.nn.standardize(h) @ table.T / _WIDTH**0.5
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, values).mean()
        return loss, (logits.argmax(-1) == values).mean()

    @jax.jit
    def step(params: Any, state: Any, key: jax.Array) -> tuple[Any, Any]:
        gradients, _ = jax.grad(score, has_aux=True)(params, key, _BATCH)
        updates, state = adam.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    state = adam.init(params)
    for key in jax.random.split(data_key, _STEPS.value):
        params, state = step(params, state, key)
    evaluate = jax.jit(score, static_argnums=2)
    valid, test = (evaluate(params, jax.random.key(-i), _HELD_OUT)[1] for i in (1, 2))
    return float(valid), float(test)


def main(_: list[str]) -> None:
    for name in _CHOSEN.value:
        tried = {float(rate): accuracies(name, float(rate)) for rate in _RATES.value}
        rate = max(tried, key=lambda rate: tried[rate][0])
        print(json.dumps({"core": name, "rate": rate, "test/accuracy": tried[rate][1]}), flush=True)


if __name__ == "__main__":
    app.run(main)

"""A stream of associations that changes task without notice, and returns to earlier ones.

A task gives labels to a few of the keys. A trial takes two tokens: one asks for a key's label, and
the next tells it. Each visit to a task asks for all its keys once in each of a few rounds.
"""

import functools

import numpy as np
from study import Row, Study

from srwm_smt import smt

KEYS, LABELS, TASK_KEYS, ROUNDS = 16, 4, 4, 3
VISIT_TOKENS = 2 * TASK_KEYS * ROUNDS
_TRAINING_TASKS, _TRAINING_VISITS = 3, 5


def _distinct(rng: np.random.Generator, shape: tuple[int, ...], limit: int) -> np.ndarray:
    """[*shape, TASK_KEYS] distinct numbers below `limit`, by Floyd's algorithm."""
    chosen = np.zeros((*shape, TASK_KEYS), int)
    for i, top in enumerate(range(limit - TASK_KEYS, limit)):
        drawn = rng.integers(np.full(shape, top + 1))
        chosen[..., i] = np.where((chosen[..., :i] == drawn[..., None]).any(-1), top, drawn)
    return rng.permuted(chosen, axis=-1)


def stream(rng: np.random.Generator, visits: np.ndarray) -> smt.Sequences:
    """`visits` [B, N] numbers each visit's task, from 0. Returns [B, N · VISIT_TOKENS]."""
    count, tasks = len(visits), visits.max() + 1
    keys = _distinct(rng, (count, tasks), KEYS)
    labels = rng.integers(LABELS, size=keys.shape)
    order = _distinct(rng, (*visits.shape, ROUNDS), TASK_KEYS)
    trials = np.arange(count)[:, None, None, None], visits[..., None, None], order
    key, label = keys[trials], labels[trials]
    inputs = np.stack([key, KEYS + key * LABELS + label], -1).reshape(count, -1)
    asks = inputs < KEYS
    return smt.Sequences(inputs, label.repeat(2).reshape(count, -1), np.ones_like(asks), asks)


def _training_streams(rng: np.random.Generator, count: int, length: int) -> smt.Sequences:
    hops = rng.integers(1, _TRAINING_TASKS, (count, length // VISIT_TOKENS))
    return stream(rng, hops.cumsum(1) % _TRAINING_TASKS)


def _task(*, length: int) -> object:
    return smt.token_task(functools.partial(_training_streams, length=length), KEYS * (1 + LABELS))


def training(study: Study) -> Row:
    """The overrides of smt/needle that train a core by BPTT on five visits to three tasks."""
    smt.register_task("switching", _task)
    overrides = {"task.name": "switching", "task.length": _TRAINING_VISITS * VISIT_TOKENS}
    overrides |= {"method": "bptt"}
    overrides |= {"core.name": "srwm", "core.layers": 1, "core.heads": 4, "model.width": 64}
    overrides |= {"bptt.steps": study.choose(smoke=4, cpu=1000, paper=20_000)}
    overrides |= {"bptt.batch_size": 8, "bptt.learning_rate": 1e-2, "bptt.eval_every": 0}
    return overrides | {"eval.valid_sequences": 128, "eval.test_sequences": 512}

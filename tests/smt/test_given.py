"""Sequences from Python, as arrays and as iterators."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import srwm_smt
from srwm_smt import InputError
from srwm_smt.data.sequences import Window
from srwm_smt.smt import heads
from srwm_smt.tasks import given_sources
from tests.helpers import TINY, assert_close, normal
from tests.tasks.helpers import from_python

SMALL = {name: x for name, x in TINY.items() if name != "task.length"}
BPTT = SMALL | {"method": "bptt", "core.name": "lstm"}


def completed(source, name="smt/sequences", **changes):
    changes = {"task.as_given": True} | changes
    section, task = from_python([source() for _ in "abc"], name, **changes)
    return section, task.source


def labelled(seed, count=None):
    """Batches of unequal sequences, each labelled by the sign of its first feature's mean."""
    rng = np.random.default_rng(seed)
    for _ in itertools.islice(itertools.count(), count):
        labels = rng.integers(2, size=10)
        yield [rng.normal([2 * y - 1, 50], 1, (rng.integers(4, 13), 2)) for y in labels], labels


IDS, REALS = np.array([[1, 2, 3], [4, 0, -1]]), normal(0, 2, 3, 2)


@pytest.mark.parametrize(
    ("batch", "form", "targets", "asked"),
    [
        (IDS, ("next", 5, 5), [[2, 3], [0, 0]], [[1, 1], [1, 0]]),
        ((IDS, [7, 8]), ("sequence", 5, 2), [[0, 0, 0], [0, 1, 0]], [[0, 0, 1], [0, 1, 0]]),
        ((REALS, IDS), ("step", 0, 5), IDS.clip(0), IDS >= 0),
        ((REALS, REALS[..., 0]), ("step", 0, 0), REALS[..., :1], np.ones((2, 3))),
        (
            {"inputs": [[1, 2], [3]], "targets": [0.5, 1.5]},
            ("sequence", 4, 0),
            [[[np.nan], [0.5]], [[1.5], [0]]],
            [[0, 1], [1, 0]],
        ),
    ],
)
@pytest.mark.parametrize("is_iterator", [False, True])
def test_each_form_puts_its_targets_where_they_belong(batch, form, targets, asked, is_iterator):
    def source():
        own = batch.copy() if hasattr(batch, "copy") else (*batch,)[:1] + batch[1:]
        return iter([own]) if is_iterator else own

    task, data = completed(source)
    assert (task.targets_per, task.vocabulary, task.classes) == form
    found = data.held_out("test", 0)
    np.testing.assert_array_equal(found.targets, targets)
    np.testing.assert_array_equal(found.target_mask, asked)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: (IDS, [1]), "2 inputs and 1 targets"),
        (lambda: ([["cat"], ["dog"]], [0, 1]), "must hold arrays of numbers"),
        (lambda: (IDS[:, ::-1], [0, 1]), "inside a sequence"),
        (lambda: (IDS, IDS[:, :2]), "2 classes for a sequence of 3 steps"),
        (lambda: ([REALS[0], REALS[1, :, :1]], [0, 1]), "1 real values.*takes 2"),
        (lambda: np.zeros((2, 3, 4, 5)), r"shape \[3, 4, 5\]"),
        (lambda: iter([]), "holds no sequences"),
        (lambda: IDS, "hold the same examples"),
    ],
)
def test_a_faulty_source_is_refused_before_training(source, message):
    with pytest.raises(InputError, match=message):
        completed(source)


def test_any_config_takes_data_and_a_short_generator_repeats():
    task, data = completed(lambda: ((np.full((1, 3), i),) for i in range(3)), "smt/vectors")
    assert (task.name, task.vocabulary) == ("data", 3)
    drawn = data.windows(np.random.default_rng(0), np.ones(7, bool), Window(0, 1, 2))
    assert drawn.inputs[:, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]


@pytest.mark.slow
def test_a_generator_is_read_by_one_thread_and_its_fault_costs_no_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(given_sources, "_MOST_READ", 20)
    threads = set()

    def faulty():
        for batch in labelled(0, 6):
            threads.add(threading.current_thread())
            yield batch
        yield np.zeros((1, 5, 2)), [2]

    def train(source):
        data = source, labelled(1, 1), labelled(2, 1)
        return srwm_smt.train("smt/sequences", tmp_path, BPTT | {"bptt.steps": 20}, data=data)

    with pytest.raises(InputError, match=r"data\['train'\] has the id 2, and task.classes is 2"):
        train(faulty())
    assert threads == {threading.current_thread()}
    stopped = srwm_smt.load(tmp_path)
    assert 10 < stopped._progress.step < 20
    with pytest.raises(InputError, match="came from Python"):
        stopped.evaluate()
    run = train(labelled(3))
    assert run.results["finished"]
    assert run.config.task.mean == stopped.config.task.mean
    inputs, _ = next(labelled(4))
    alone = np.concatenate([run.predict([x]).probabilities for x in inputs[:2]])
    assert_close(run.predict(inputs).probabilities[:2], alone)


@pytest.mark.slow
def test_arrays_predict_in_their_own_units_and_may_not_change(tmp_path):
    data = [(x := normal(i, 8, 5, 2), x.sum(-1) + np.float64(1e9)) for i in range(3)]
    run = srwm_smt.train("smt/sequences", tmp_path, SMALL, data=data)
    value, low, high, *_ = run.predict([x[0], x[1, :3]])
    assert np.isnan(value[..., 0]).tolist() == [[False] * 5, [False] * 3 + [True] * 2]
    assert (low[0] > 1e9 - 20).all()
    assert (low[0] < value[0]).all()
    assert (high[0] < 1e9 + 20).all()
    assert run.results["test/squared_error"] < 10
    assert srwm_smt.load(tmp_path, data=data).evaluate() == run.results
    data[1][0][0, 0, 0] += 1
    with pytest.raises(InputError, match=r"data\['valid'\] is not the data"):
        srwm_smt.train("smt/sequences", tmp_path, SMALL, data=data)


def test_a_large_vocabulary_is_scored_in_parts_with_the_same_gradient(monkeypatch):
    head = heads.TokenHead(2000, 4, jnp.float32, nnx.Rngs(0))
    features, targets = normal(0, 3, 7, 4), np.arange(21).reshape(3, 7)

    def loss(head, x):
        return heads.scores_of(head, x, targets)["loss"].sum()

    whole = jax.value_and_grad(loss, (0, 1))(head, features)
    monkeypatch.setattr(heads, "_LOGITS_AT_ONCE", 8000)
    assert_close(jax.value_and_grad(loss, (0, 1))(head, features), whole)
    assert "7,2000]" not in str(jax.make_jaxpr(jax.grad(loss))(head, features))


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_labelled_sequences_of_unequal_length_are_learned_from_three_generators(tmp_path):
    data = {"train": labelled(0), "valid": labelled(1), "test": labelled(2)}
    steps = {"smt.steps": 200, "dmt.steps": 100, "eval.test_sequences": 512}
    run = srwm_smt.train("smt/sequences", tmp_path, steps, data=data)
    assert run.results["test/accuracy"] > 0.95
    inputs, labels = next(labelled(3))
    assert (run.predict(inputs).value == labels).mean() >= 0.9

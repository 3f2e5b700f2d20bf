import jax
import numpy as np
import pytest

from srwm_smt import load_config
from srwm_smt.data import episodes
from srwm_smt.fewshot import evaluation
from srwm_smt.fewshot.model import Classifier
from tests.data.test_episodes import numbered
from tests.helpers import normal


def test_the_interval_covers_the_mean_95_times_in_100():
    samples = np.random.default_rng(0).normal(size=(2000, 5))
    covered = [abs(sample.mean()) < evaluation.interval(sample) for sample in samples]
    assert np.mean(covered) == pytest.approx(0.95, abs=0.012)


def test_occurrences_count_each_label():
    assert evaluation.occurrences(np.array([[2, 0, 2, 2, 1, 0]])).tolist() == [[1, 1, 2, 3, 1, 2]]


def test_the_nearest_mean_uses_the_earlier_items_of_its_segment():
    features, targets = normal(0, 3, 16, 8), np.random.default_rng(0).integers(5, size=(3, 16))
    batch = episodes.Episodes(features, None, targets, targets, None, None)
    model = Classifier(load_config("fewshot/fc100:smoke"))
    found = np.asarray(jax.jit(lambda batch: evaluation.scores(model, batch, 8).nearest)(batch))
    for b, t in np.ndindex(3, 16):
        seen, labels = features[b, t // 8 * 8 : t], targets[b, t // 8 * 8 : t]
        means = {label: seen[labels == label].mean(0) for label in labels}
        cosines = {c: x @ features[b, t] / np.linalg.norm(x) for c, x in means.items()}
        assert found[b, t] == max(cosines, key=cosines.get, default=0)


def test_a_streams_metrics_are_those_of_a_known_learner():
    rng, order = np.random.default_rng(0), np.array([[0, 1], [1, 0]] * 100)
    streams = episodes.delayed(rng, [numbered([15] * 5)] * 2, 5, 15, order, 0 * order)

    def learner(drawn):
        """On source 0, repeats the label that an item's class last had. On source 1, is wrong."""
        labels = np.full(drawn.targets.shape, -1)
        for b, items in enumerate(drawn.inputs):
            known = {}
            for t in np.flatnonzero(drawn.sources[b] == 0):
                labels[b, t] = known.get(items[t] // 15, -1)
                known[items[t] // 15] = drawn.targets[b, t]
        return evaluation.Scores(np.ones(labels.shape), labels, labels, labels)

    metrics = evaluation.delayed(learner, streams, ["easy", "hard"], rng)
    assert metrics["accuracy"] == pytest.approx(70 / 150)
    for place in ("first", "second"):
        assert metrics[f"easy_{place}/by_occurrence"] == [0] + [1] * 14
        assert metrics[f"easy_{place}/by_position"][::74] == [0, 1]
        assert [metrics[f"easy_{place}/occurrence_{n}"] for n in (1, 2, 3, 5, 10)] == [
            0,
            1,
            1,
            1,
            1,
        ]
        assert (metrics[f"easy_{place}/from_5th"], metrics[f"hard_{place}/from_5th"]) == (1, 0)
        assert metrics[f"easy_{place}/shuffled_from_5th"] == pytest.approx(0.2, abs=0.03)
        assert metrics[f"easy_{place}/counting_from_5th"] == pytest.approx(0.275, abs=0.02)


def test_a_query_counts_for_the_task_that_showed_its_class():
    # Classes have ten items. Each episode shows two tasks of two, and then asks.
    inputs = np.array([[0, 10, 20, 30, 11], [30, 0, 10, 20, 21], [30, 0, 10, 20, 12]])
    drawn = episodes.Episodes(inputs, *[np.zeros_like(inputs)] * 5)
    found = evaluation.Scores(None, np.array([[0], [0], [1]]), None, None)
    metrics = evaluation.by_task(found, drawn, np.arange(4) * 10, 2)
    assert metrics == {"task_1_accuracy": 1, "task_2_accuracy": 0.5}

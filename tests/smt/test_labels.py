"""A label may be any whole number or text, and its name changes nothing."""

import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError
from tests.helpers import TINY, normal
from tests.marks import cases
from tests.tasks.helpers import from_python

BPTT = {name: x for name, x in TINY.items() if name != "task.length"}
BPTT |= {"method": "bptt", "core.name": "lstm", "eval.test_sequences": 0}
CLASSES = np.random.default_rng(0).integers(3, size=120)
X = normal(0, 120, 4, 2) + CLASSES[:, None, None]


def train(folder, y, **fields):
    data = {"train": (X[:80], y[:80]), "test": (X[80:], y[80:])}
    return srwm_smt.train("smt/sequences", folder, BPTT | fields, data=data)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return train(tmp_path_factory.mktemp("plain"), CLASSES)


@cases(
    "names",
    [[2, 0, 1], [1, -1, 0], [10**12, 7, -100], ["emu", "=cat", "<dog>"]],
    quick=lambda names: -1 in names,
)
def test_relabelling_the_classes_changes_no_score(names, plain, tmp_path):
    y = np.array(names)[CLASSES]
    results = train(tmp_path / "run", y).results
    for name in ("test/loss", "test/accuracy", "test/targets", "valid/loss"):
        assert results[name] == pytest.approx(plain.results[name], rel=1e-5)
    srwm_smt.load(tmp_path / "run").export(tmp_path / "a.safetensors")
    found, expected = srwm_smt.load(tmp_path / "a.safetensors").predict(X), plain.predict(X)
    np.testing.assert_array_equal(found.value, np.array(names)[expected.value])
    in_order = expected.probabilities[:, np.argsort(names)]
    np.testing.assert_allclose(found.probabilities, in_order, atol=1e-5)
    assert results["test/accuracy"] == pytest.approx((found.value == y)[80:].mean())
    assert train(tmp_path / "run", y, **{"bptt.steps": 4}).results["step"] == 4


def measured(y, **fields):
    return from_python((X, y), **fields)


@pytest.mark.parametrize(
    ("y", "fields", "labels", "classes"),
    [
        (CLASSES > 0, {}, (False, True), 2),
        (CLASSES + 1, {}, (1, 2, 3), 3),
        (CLASSES + 1, {"task.classes": 5}, (), 5),
        (CLASSES - 1, {"task.labels": "1,0,-1,9"}, (1, 0, -1, 9), 4),
        (np.array(["a", "b", "c"], object)[CLASSES], {}, ("a", "b", "c"), 3),
    ],
)
def test_the_labels_are_measured_unless_they_are_set(y, fields, labels, classes):
    task = measured(y, **fields)[0]
    assert (task.labels, task.classes) == (labels, classes)


@pytest.mark.parametrize("names", [[-1, 1, 1], [-1, 0, 0], [-2, -1, 1]], ids=str)
def test_negative_labels_at_every_step_that_look_like_classes_are_refused(names):
    y = np.array(names)[CLASSES][:, None].repeat(4, 1)
    with pytest.raises(InputError, match=r"set task\.labels=-") as refusal:
        measured(y)
    listed = str(refusal.value).partition("task.labels=")[2].partition(";")[0]
    assert measured(y, **{"task.labels": listed})[1].held_out("test", 0).target_mask.all()


def test_a_run_says_how_many_steps_are_not_scored(tmp_path, capsys):
    y = np.where(np.arange(4) < 3, -1, CLASSES[:, None])
    assert train(tmp_path, y).results["test/unscored"] == 120
    assert "120 of 160 targets of data['test'] are negative" in capsys.readouterr().err


def test_text_at_every_step_comes_back_as_text(tmp_path):
    run = train(tmp_path, np.array(["noun", "verb", "other"])[CLASSES][:, None].repeat(4, 1))
    found = run.predict([X[0], X[1, :2]]).value
    assert found[1, 2:].tolist() == ["", ""]
    assert {*found[0]} <= {"noun", "verb", "other"}


def test_step_and_predict_check_their_inputs_as_training_does(plain):
    with pytest.raises(InputError, match="NaN"):
        plain.step([[np.nan, 0]])
    with pytest.raises(InputError, match="one batch size"):
        plain.step(X[:2, 0], state=plain.model.initial_state(1))
    pixels = np.random.default_rng(0).integers(256, size=(4, 4, 2), dtype=np.uint8)
    for call in (lambda: plain.predict(pixels), lambda: plain.step(pixels[0])):
        with pytest.raises(InputError, match="Scale them alike"):
            call()
    with pytest.raises(InputError, match=r"data\['test'\] has values from"):
        from_python({"train": X, "test": pixels})

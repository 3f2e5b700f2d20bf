"""No held-out row of a user's data is trained on, and a held-out source is sampled evenly."""

import itertools

import numpy as np
import pytest

from srwm_smt import InputError
from srwm_smt.data.sequences import Window
from srwm_smt.data.text_files import read_tokens
from srwm_smt.tasks import given_sources
from srwm_smt.tasks.given import Given
from tests.helpers import normal, write_files
from tests.tasks.helpers import from_python, splits

ROWS = normal(0, 300, 5, 1)
ROWS[:, 0, 0] = np.arange(300)  # Names each row.
LABELS = np.arange(300) // 100


def given(data, **fields):
    return from_python(data, **fields)[1].source


def names(batch):
    return set(batch.inputs[:, 0, 0].astype(int).tolist())


def drawn(source, count=3000):
    return source.windows(np.random.default_rng(0), np.ones(count, bool), Window(0, 5, 6))


def assert_apart(train, valid, test):
    assert train
    assert valid
    assert test
    assert len(train | valid | test) == len(train) + len(valid) + len(test)


FORMS = {
    "arrays": lambda x, y: (x, y),
    "float64": lambda x, y: (x.astype(float), list(y)),
    "padded": lambda x, y: (np.pad(x, ((0, 0), (0, 2), (0, 0)), constant_values=np.nan), y),
    "loader": lambda x, y: [(x[i : i + 20], y[i : i + 20]) for i in range(0, len(x), 20)],
    "generator": lambda x, y: zip(x, y, strict=True),
}


@pytest.mark.parametrize("seed", range(12))
def test_no_held_out_sequence_from_python_is_trained_on(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    rows = {"train": rng.integers(300, size=400), "valid": rng.integers(300, size=80)}
    rows |= {"test": rng.integers(300, size=80)}
    rows = {k: x for k, x in rows.items() if k == "train" or rng.random() < 0.6}
    data = {k: FORMS[rng.choice([*FORMS])](ROWS[x], LABELS[x]) for k, x in rows.items()}
    if seed % 3 == 0:
        monkeypatch.setattr(given_sources, "_MOST_READ", 200)
        data["train"] = itertools.cycle(FORMS["loader"](ROWS[rows["train"]], LABELS[rows["train"]]))
    source = given(data)
    valid, test = (names(source.held_out(split, 0)) for split in ("valid", "test"))
    assert_apart(names(drawn(source)), valid, test)
    assert test == set(rows.get("test", test))


@pytest.mark.parametrize("form", FORMS)
def test_the_same_sequences_in_two_splits_are_refused(form):
    with pytest.raises(InputError, match=r"data\['train'\] and data\['test'\] hold the same"):
        given({"train": (ROWS, LABELS), "test": FORMS[form](ROWS[::-1], LABELS[::-1])})


@pytest.mark.parametrize("form", ["arrays", "loader", "generator"])
def test_sorted_sequences_are_shuffled_and_cut_from_every_class(form):
    source = given(FORMS[form](ROWS, LABELS))
    for batch in (drawn(source, 32), source.held_out("valid", 0), source.held_out("test", 0)):
        assert {x // 100 for x in names(batch)} == {0, 1, 2}


@pytest.mark.parametrize("labels", [np.arange(3000) // 1000, np.arange(3000) % 3])
@pytest.mark.parametrize("form", ["arrays", "loader", "generator"])
def test_a_finite_held_out_source_is_sampled_evenly(form, labels, monkeypatch):
    monkeypatch.setattr(given_sources, "_MOST_READ", 200)
    monkeypatch.setattr(given_sources, "_MOST_BYTES", 300_000)
    source = given({"train": (ROWS, LABELS), "test": FORMS[form](normal(1, 3000, 5, 1), labels)})
    test = source.held_out("test", 100)
    assert np.bincount(test.targets[test.target_mask], minlength=3).min() > 20


def test_a_held_out_loader_is_known_by_its_content_in_any_order():
    def digest(rows):
        test = FORMS["loader"](ROWS[rows], LABELS[rows])
        return Given({"train": (ROWS, LABELS), "test": test}).digests()["data['test']"]

    assert digest(np.arange(50)) == digest(np.arange(50)[::-1]) != digest(np.arange(1, 51))


def test_a_run_inside_the_folder_of_its_text_is_not_read(tmp_path):
    files = {"a.txt": b"one", "run/config.json": b"{}", "run/checkpoints/1/d": b"\0"}
    assert read_tokens(write_files(tmp_path, files)).tobytes() == b"\xffone"


def test_an_endless_source_that_is_sorted_is_refused(monkeypatch):
    monkeypatch.setattr(given_sources, "_MOST_READ", 20)
    monkeypatch.setattr(given_sources, "_MOST_SORTED", 80)
    with pytest.raises(InputError, match="sorted by target"):
        given({"train": (ROWS, LABELS), "test": itertools.repeat((ROWS[0], 1))})


def test_windows_that_slide_along_a_series_share_no_step_between_splits():
    windows = np.lib.stride_tricks.sliding_window_view(np.arange(400.0), 6)[::2, :, None]
    source = given(windows)
    found = [drawn(source), source.held_out("valid", 0), source.held_out("test", 0)]
    assert_apart(*({*x.inputs.ravel(), *x.targets.ravel()} for x in found))


@pytest.mark.parametrize("has_test", [False, True])
def test_no_held_out_row_of_a_file_is_trained_on(has_test, tmp_path):
    np.save(tmp_path / "all.npy", ROWS.repeat(2, 0))
    np.save(tmp_path / "test.npy", ROWS[::7])
    parts = splits("vectors", tmp_path / "all.npy", tmp_path / "test.npy" if has_test else "")
    found = [names(parts[split].pieces(4, 0)) for split in ("train", "valid", "test")]
    assert_apart(*found)
    assert len(set.union(*found)) == 300
    assert {x // 100 for x in found[1]} == {0, 1, 2}


STORIES = [f"Story {i} is about a cat on a mat." for i in range(60)]


@pytest.mark.parametrize("joint", ["\n<|endoftext|>\n", "\n"])
@pytest.mark.parametrize("layout", ["inside the folder", "inside the file"])
def test_held_out_text_is_not_trained_on(layout, joint, tmp_path):
    files = {"test.txt": joint.join(STORIES[20:30]), "all.txt": joint.join(STORIES)}
    if layout == "inside the folder":
        files["all.txt"] = joint.join(STORIES[:20] + STORIES[30:])
    write_files(tmp_path, {name: x.encode() for name, x in files.items()})
    path = tmp_path if layout == "inside the folder" else tmp_path / "all.txt"
    parts = splits("text", path, tmp_path / "test.txt")
    seen = bytes(parts["train"].targets) + bytes(parts["valid"].targets)
    assert [i for i, x in enumerate(STORIES) if x.encode() not in seen] == [*range(20, 30)]


def test_held_out_ids_are_not_trained_on(tmp_path):
    np.save(tmp_path / "all.npy", np.arange(1000))
    np.save(tmp_path / "test.npy", np.arange(900, 1000, dtype=np.uint16))
    parts = splits("tokens", tmp_path / "all.npy", tmp_path / "test.npy", vocabulary=1000)
    assert parts["valid"].targets.max() == 899

import gzip
import io

import numpy as np
import pytest

from srwm_smt import InputError, load_config
from srwm_smt.data.sequences import Window
from srwm_smt.runs.methods import resolve
from tests.helpers import normal
from tests.tasks.helpers import built, splits

# Documents of 7 ids, each ending in the separator 999.
IDS = np.where(np.arange(980) % 7 == 6, 999, np.arange(980))
ROWS = np.where(np.arange(6) < 3 + np.arange(40)[:, None] % 4, np.arange(240).reshape(40, 6), -1)
SERIES = normal(0, 40, 6, 2)


def npy(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def task(folder, config, content, name="data.npy", **fields):
    """The resolved `task` section and the task, with each array among `fields` as a file."""
    for field, value in {"path": content, **fields}.items():
        if isinstance(value, bytes | np.ndarray):
            fields[field] = folder / f"{field}-{name}"
            fields[field].write_bytes(value if isinstance(value, bytes) else npy(value))
    section = resolve(
        load_config(f"smt/{config}", {f"task.{k}": x for k, x in fields.items()})
    ).task
    return section, built(section)


@pytest.mark.parametrize(
    ("name", "content", "fields"),
    [
        ("a.npy", IDS, {}),
        ("a.npy", IDS.astype(">u2"), {}),
        ("a.npy", IDS.astype("u8"), {}),
        ("a.bin", IDS, {}),
        ("blob", IDS.astype("<u2").tobytes(), {}),
        ("a.BIN", IDS.astype("<u2").tobytes(), {}),
        ("a.bin", IDS.astype("<i4").tobytes(), {"bin_type": "int32"}),
    ],
    ids=range(7),
)
def test_every_saved_form_gives_the_same_documents(tmp_path, name, content, fields):
    section, found = task(tmp_path, "tokens", content, name, separator=999, length=10, **fields)
    test = found.source.held_out("test", 0)
    assert section.vocabulary == 1000
    assert (test.inputs[:, 0] == 999).all()
    assert (test.target_mask.sum(1) == 7).all()
    np.testing.assert_array_equal(test.targets[test.target_mask], IDS[-42:])


def test_separate_targets_stay_with_their_inputs_and_negative_ones_are_not_scored(tmp_path):
    targets = np.where(IDS % 2, -100, IDS + 5)
    section, found = task(tmp_path, "tokens", IDS, targets_path=targets)
    batch = found.source.windows(np.random.default_rng(0), np.arange(64) < 8, Window(3, 5, 1))
    assert section.vocabulary == 1000
    np.testing.assert_array_equal(batch.target_mask, batch.input_mask & (batch.inputs % 2 == 0))
    assert (batch.targets - batch.inputs == 5)[batch.target_mask].all()


def test_rows_are_documents_whose_padding_is_masked(tmp_path):
    source = task(tmp_path, "tokens", np.asfortranarray(ROWS), as_given=True)[1].source
    test = source.held_out("test", 0)
    np.testing.assert_array_equal(test.targets[test.target_mask], ROWS[-2:, 1:][ROWS[-2:, 1:] >= 0])
    batch = source.windows(np.random.default_rng(0), np.arange(256) < 8, Window(2, 2, 1))
    assert (batch.targets - batch.inputs == 1)[batch.target_mask].all()
    assert batch.inputs.max() < ROWS[-3, 0]


def test_vectors_are_measured_on_training_rows_alone_and_then_need_no_file(tmp_path):
    series = changed(SERIES.astype(float) * [100, 0] + [5, 3], np.s_[::2, 4:], np.nan)
    section, found = task(tmp_path, "vectors", series, as_given=True)
    train = series[:37, :-1]
    np.testing.assert_allclose(section.mean, np.nanmean(train, (0, 1)), 1e-6)
    np.testing.assert_allclose(section.deviation, [np.nanstd(train[..., 0]), 1], 1e-6)
    test = found.source.held_out("test", 0)
    assert test.target_mask.sum(1).tolist() == [3, 5]
    assert np.isfinite(test.inputs).all()
    last_value = np.nanmean(np.square(np.diff(series[-2:], axis=1)))
    assert found.baselines(test) == pytest.approx({"last_value_squared_error": last_value}, 1e-5)
    (tmp_path / "path-data.npy").unlink()
    config = load_config("smt/vectors")
    config.task.update(section)
    assert resolve(config).task.to_dict() == section.to_dict()


def test_a_test_file_leaves_all_the_rest_for_training_and_validation(tmp_path):
    for name, array in (("a.npy", SERIES), ("b.npy", SERIES[:3, :4] + 9)):
        np.save(tmp_path / name, array)
    parts = splits("vectors", tmp_path / "a.npy", tmp_path / "b.npy")
    train, valid, test = (parts[x].pieces(0, 0).inputs for x in ("train", "valid", "test"))
    assert sorted([*train[:, 0, 0], *valid[:, 0, 0]]) == sorted(SERIES[:, 0, 0])
    np.testing.assert_array_equal(test, SERIES[:3, :3] + 9)


FAULTS = [
    ("tokens", b"", {}, "is empty"),
    ("tokens", npy(IDS)[:-8], {}, "cut short"),
    ("tokens", npy(IDS)[:20], {}, "cut short"),
    ("tokens", npy(IDS, np.savez), {}, "is a zip"),
    ("tokens", gzip.compress(npy(IDS), mtime=0), {}, "is gzipped"),
    ("tokens", np.array([[1], [2, 3]], object), {}, "no plain array"),
    ("tokens", b"1 2 3", {}, r"not a \.npy file or named \.bin"),
    ("tokens", b"abc", {"name": "a.bin"}, "does not hold uint16"),
    ("tokens", b"ab" * 400, {"name": "a.bin", "bin_type": "uint32"}, r"Check task\.bin_type"),
    ("tokens", SERIES, {}, "smt/vectors takes real ones"),
    ("tokens", IDS[:50], {}, "need 200 ids"),
    ("tokens", IDS - 1, {}, "holds a negative id"),
    ("tokens", changed(ROWS, (3, 0), -1), {}, "negative id inside"),
    ("tokens", IDS, {"vocabulary": 999}, "holds the id 999"),
    ("tokens", IDS, {"targets_path": IDS[1:]}, r"\[980\], but its targets"),
    ("tokens", IDS, {"targets_path": IDS, "test_path": IDS}, "test_targets_path goes with"),
    ("tokens", IDS, {"targets_path": IDS % 2 * 2 - 1}, "has the labels -1, 1"),
    ("tokens", IDS, {"test_path": IDS}, "hold the same examples"),
    ("vectors", SERIES, {"test_path": SERIES[::-1].astype(float)}, "hold the same examples"),
    ("vectors", SERIES, {"test_path": SERIES * 255}, "Scale them alike"),
    ("tokens", "", {}, r"--config\.task\.path"),
    ("vectors", SERIES[0], {}, r"\[sequences, time, features\]"),
    ("vectors", SERIES[:2], {}, "need 3 rows"),
    ("vectors", changed(SERIES, (0, 1), np.nan), {}, "NaN inside"),
    ("vectors", changed(SERIES, (0, 5, 0), np.nan), {}, "some features NaN"),
    ("vectors", changed(SERIES, (0, 1), np.inf), {}, "infinite"),
    ("vectors", changed(SERIES, (0, 1), np.inf).astype("f2"), {}, "infinite"),
    ("vectors", SERIES, {"test_path": SERIES[..., :1]}, "number of features"),
]


@pytest.mark.parametrize(("config", "content", "fields", "message"), FAULTS, ids=range(len(FAULTS)))
def test_faults_are_named(tmp_path, config, content, fields, message):
    with pytest.raises(InputError, match=message):
        task(tmp_path, config, content, **fields)[1].source.held_out("test", 0)

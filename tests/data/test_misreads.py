"""Files that look like one thing and are another give the right values, or are refused."""

import errno
import io
import tarfile
import tracemalloc

import numpy as np
import pytest

from srwm_smt import InputError, cli, storage
from srwm_smt.data import folders, image_folders, image_sets
from srwm_smt.run_folder import RunFolder
from srwm_smt.tasks import fields_of
from tests.helpers import encoded, pattern, pattern_files, write_files
from tests.tasks.helpers import built, splits

IDS = np.random.default_rng(0).integers(1, 500, 2000)


def ids_in(path, content, separator=-1):
    path.write_bytes(content)
    parts = splits("tokens", path, vocabulary=500, separator=separator)
    return np.concatenate([x.inputs for x in parts.values()])


def npy(*parts):
    file = io.BytesIO()
    for part in parts:
        np.save(file, part)
    return file.getvalue()


def shard(count):
    header = np.pad([20240520, 1, count], (0, 253)).astype("<i4")
    return header.tobytes() + IDS.astype("<u2").tobytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (IDS.astype("<i8").tobytes(), "task.bin_type=int64"),
        (IDS.astype("<u4").tobytes(), "task.bin_type=int32"),
        ((IDS * 256).astype("<u4").tobytes(), "task.bin_type=int32"),
        (" ".join(map(str, IDS)).encode()[:4000], "ids as text"),
        (npy(*np.split(IDS, 10)), "longer than its array"),
        (shard(2001), "not as long as its header says"),
    ],
    ids=range(6),
)
def test_ids_of_another_kind_are_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        ids_in(tmp_path / "ids.bin", content)


@pytest.mark.parametrize("content", [shard(2000), npy(IDS[None])], ids=["llm.c", "one row"])
def test_a_shard_and_one_row_are_a_stream(content, tmp_path):
    np.testing.assert_array_equal(ids_in(tmp_path / "ids.bin", content), IDS[:-1])
    with pytest.raises(InputError, match=r"task\.separator must be below the vocabulary, 500"):
        ids_in(tmp_path / "ids.bin", content, separator=50256)


def test_vectors_far_from_zero_keep_their_signal(tmp_path):
    wave, seen = np.sin(np.arange(320).reshape(20, 16, 1) / 3), []
    for offset in (0, 1e8):
        np.save(path := tmp_path / f"{offset}.npy", wave + offset)
        task = {"name": "vectors", "path": str(path), "test_path": "", "length": 9, "mean": []}
        task["as_given"] = True  # So that both hold out the same rows.
        task |= fields_of(task).measured()
        found = built(task)
        seen.append((found.source.held_out("test", 0).inputs - task["mean"]) / task["deviation"])
    np.testing.assert_allclose(*seen, atol=1e-6)
    written = found.inputs.written(found.inputs.parsed("100000000.25"))
    assert float(written) == pytest.approx(1e8 + 0.25, abs=1e-6)
    np.save(path, wave.repeat(2, -1))
    with pytest.raises(InputError, match="has 2 features, and the model has 1"):
        built(task).source.held_out("test", 0)


def decoded(path, class_depth=0):
    return image_sets.decode(image_folders.reader(path, class_depth), 16, 1)


def test_folders_inside_classes_need_a_depth(tmp_path):
    names = [f"{family}/{species}/0.png" for family in "ab" for species in "xy"]
    write_files(tmp_path, dict.fromkeys(names, encoded(pattern(0, 0))))
    with pytest.raises(InputError, match=r"'a' has the folders 'x' and 'y'.*data\.class_depth"):
        decoded(tmp_path)
    assert [len(decoded(tmp_path, depth)[1]) for depth in (1, 2)] == [2, 4]


def test_twelve_bits_fill_the_range_of_the_whole_set(tmp_path):
    ramp = np.arange(256, dtype=np.uint16).reshape(16, 16) * 16 + 15
    write_files(tmp_path, {"a/0.png": encoded(ramp), "b/0.png": encoded(ramp // 4)})
    bright, dark = decoded(tmp_path)[0].reshape(2, -1)
    np.testing.assert_allclose([bright, dark], np.outer([1, 0.25], np.arange(256)), atol=1)


@pytest.mark.parametrize("kind", [tarfile.LNKTYPE, tarfile.SYMTYPE])
def test_a_tar_keeps_its_links_and_its_names_from_above(kind, tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz") as tar:
        for name, content in pattern_files(2, 1).items():
            entry, link = (tarfile.TarInfo(f"../set/{x}") for x in (name, f"{name}.png"))
            entry.size, link.type = len(content), kind
            link.linkname = entry.name if kind == tarfile.LNKTYPE else "0.png"
            tar.addfile(entry, io.BytesIO(content))
            tar.addfile(link)
    pixels, rows = decoded(tmp_path / "a.tgz")
    assert rows == {"c0": range(2), "c1": range(2, 4)}
    np.testing.assert_array_equal(pixels[::2], pixels[1::2])


def test_every_launch_warns_of_stray_files(tmp_path):
    write_files(tmp_path, pattern_files(2, 1) | {"c0/notes.txt": b"x"})
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped 1 of 3 files"):
            decoded(tmp_path)


def test_few_files_are_in_memory_at_once(tmp_path):
    content = encoded(np.zeros((512, 512), np.uint8), "TIFF")
    write_files(tmp_path, {f"{i % 2}/{i}.tif": content for i in range(200)})
    tracemalloc.start()
    decoded(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * len(content)


def test_a_full_cache_is_named_with_the_way_to_move_it(tmp_path):
    def write(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(OSError, match=f"{folders.cache_dir()}.*No space.*XDG_CACHE_HOME"):
        folders.cached([tmp_path], "full", write)


def test_a_flag_for_text_needs_a_value(capsys):
    with pytest.raises(SystemExit):
        cli.main(["configs", "smt/text", "--config.task.path"])
    assert "--config.task.path needs a value" in capsys.readouterr().err


def test_text_in_a_csv_file_stays_text_in_one_row(tmp_path):
    storage.write_csv(tmp_path / "a.csv", [["a\rb", "=1+1", -1.5]])
    assert (tmp_path / "a.csv").read_bytes() == b'"a\rb",\'=1+1,-1.5\r\n'


def test_a_run_from_before_class_depth_keeps_its_merged_classes(tmp_path):
    config = {"experiment": "fewshot", "data": {"path": "photos"}, "second_data": {"path": ""}}
    (folder := RunFolder(tmp_path)).write("config.json", {"format_version": 1, "config": config})
    assert folder.read_record().config == config | {
        "data": {"path": "photos", "class_depth": 1, "columns": ["*"]}
    }

"""Every reader gives a result or a clear error for a damaged file, and refuses a hostile one."""

import contextlib
import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from ml_collections import ConfigDict

import srwm_smt
from srwm_smt import InputError
from srwm_smt.data import archives, image_folders, image_sets, published
from srwm_smt.data.images import pixels
from srwm_smt.reports import plots
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs import methods
from tests.data.test_published import CIFAR, DIGITS, MNIST, idx
from tests.helpers import ROOT, damaged, encoded, normal, pattern, pattern_files, write_files
from tests.tasks.helpers import splits

TRIALS = int(os.environ.get("SRWM_SMT_TEST_TRIALS", "40"))
"""For each file."""


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return file.getvalue()


def tarred(files, links=()):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, target in links:
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return file.getvalue()


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def read_images(path):
    return image_sets.decode(image_folders.reader(path), 8, 3)


def read_ids(path):
    return splits("tokens", path, vocabulary=99, separator=3)


def read_published(name):
    return lambda path: image_sets.decode(published.reader(name, path.parents[1]), 8, 3)


STORY, IDS = "Zoë left.\r\n<|endoftext|>\n" * 50, np.arange(400, dtype=np.uint16) % 50
PICTURES, TABLE = pattern_files(2, 2), b"filename,label\na.jpg,n1\n"
MINI = dict.fromkeys(("train.csv", "val.csv", "test.csv"), TABLE)
MINI["images/a.jpg"] = encoded(pattern(0, 0), "JPEG")
# By file name: the content, and its reader.
FILES = {
    **{
        f"text.{x}": (STORY.encode(x), lambda path: splits("text", path))
        for x in ("utf-8", "utf-16", "utf-32")
    },
    "ids.npy": (saved(IDS), read_ids),
    "rows.npy": (saved(IDS.reshape(20, 20)), read_ids),
    "ids.bin": (IDS.tobytes(), read_ids),
    "vectors.npy": (saved(normal(0, 9, 4, 2)), lambda path: splits("vectors", path)),
    **{
        f"image.{x}": (encoded(pattern(0, 0), x), lambda path: pixels(path, 8, 3, str(path)))
        for x in ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
    },
    "set.zip": (zipped(PICTURES), read_images),
    "set.tar": (tarred(PICTURES), read_images),
    "set.tar.gz": (gzip.compress(tarred(PICTURES), mtime=0), read_images),
    "mnist/t10k-images-idx3-ubyte.gz": (idx(DIGITS), read_published("mnist")),
    "mnist/t10k-labels-idx1-ubyte.gz": (idx(np.array([7, 2, 7])), read_published("mnist")),
    "cifar100/cifar-100-binary.tar.gz": (tarred(CIFAR), read_published("fc100")),
    "miniimagenet/mini-imagenet.zip": (zipped(MINI, 0), read_published("miniimagenet")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FILES)
def test_damaged_data_gives_a_result_or_an_error_that_names_it(tmp_path, name):
    (content, read), rng = FILES[name], np.random.default_rng(0)
    messages = {}
    for trial in range(TRIALS + 1):
        folder = write_files(tmp_path / str(trial), {f"mnist/{x}": y for x, y in MNIST.items()})
        write_files(folder, {name: damaged(rng, content) if trial else content})
        try:
            read(folder / name)
        except InputError as error:
            messages[trial] = str(error)
    assert 0 not in messages
    assert not [message for message in messages.values() if str(tmp_path) not in message]


@pytest.mark.parametrize("method", ["smt", "fewshot", "rl"])
def test_a_runs_damaged_files_give_a_result_or_a_clear_error(tmp_path, method, monkeypatch):
    monkeypatch.setattr(plots, "Figure", lambda **_: NoFigure())  # Drawing takes most of the time.
    folder = RunFolder(shutil.copytree(ROOT / "tests/formats/1" / method, tmp_path / "run"))
    rng, refused = np.random.default_rng(0), 0
    for file in sorted(folder.path.glob("*.json*")):
        content = file.read_bytes()
        for _ in range(TRIALS // 2):
            file.write_bytes(damaged(rng, content))
            try:
                methods.resolve(ConfigDict(folder.read_record().config))
                srwm_smt.report(folder.path)
            except InputError:
                refused += 1
        file.write_bytes(content)
    assert refused
    assert "test/" in srwm_smt.report(folder.path).read_text("utf-8")


class NoFigure:
    @property
    def axes(self):
        return [self]

    def __getattr__(self, _):
        return self

    def __call__(self, *_, **__):
        return self

    __getitem__ = __call__


class Trap:
    """Makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("save", [pickle.dumps, lambda x: saved(np.array([x] * 300))])
def test_nothing_is_unpickled(tmp_path, save):
    path = write_files(tmp_path, {"ids.npy": save(Trap(tmp_path / "trap"))}) / "ids.npy"
    for read in (read_ids, read_images, lambda x: splits("vectors", x)):
        with pytest.raises(InputError):
            read(path)
    assert not (tmp_path / "trap").exists()
    np.load(path, allow_pickle=True)
    assert (tmp_path / "trap").exists()


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_an_archive_writes_nothing_outside_and_follows_no_link(tmp_path, kind, monkeypatch):
    secret = write_files(tmp_path, {"secret.png": encoded(pattern(9, 9))}) / "secret.png"
    files = PICTURES | dict.fromkeys(("../up.png", f"{tmp_path}/root.png"), PICTURES["c0/0.png"])
    content = zipped(files) if kind == "zip" else tarred(files, [("c0/link.png", str(secret))])
    monkeypatch.chdir(write_files(tmp_path / "in", {"set": content}))
    before = sorted(tmp_path.rglob("*"))
    with archives.open_files(tmp_path / "in/set") as listed:
        assert secret.read_bytes() not in [file.read() for file in listed]
    with contextlib.suppress(InputError):
        read_images(tmp_path / "in/set")
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("pack", [zipped, lambda files: gzip.compress(tarred(files))])
@pytest.mark.parametrize(
    ("sizes", "message"),
    [([100_001], "a file of more"), ([0] * 21, "more than 20 files"), ([99_000] * 9, "200 times")],
)
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, pack, sizes, message):
    monkeypatch.setattr(archives, "LARGEST_FILE", 100_000)
    monkeypatch.setattr(archives, "MOST_FILES", 20)
    write_files(tmp_path, {"set": pack({f"c/{i}.png": bytes(n) for i, n in enumerate(sizes)})})
    with pytest.raises(InputError, match=message):
        read_images(tmp_path / "set")


def test_a_gzipped_file_past_the_limit_is_refused(tmp_path, monkeypatch):
    (path := tmp_path / "digits.gz").write_bytes(gzip.compress(idx(DIGITS)))
    assert published.read_idx(path, 3).shape == DIGITS.shape
    monkeypatch.setattr(archives, "LARGEST_FILE", 1000)
    with pytest.raises(InputError, match="too large"):
        published.read_idx(path, 3)


def test_an_image_past_the_limit_is_refused_by_its_header():
    png = PICTURES["c0/0.png"]
    header = b"IHDR" + struct.pack(">II", 178_956_971, 1) + png[24:29]
    with pytest.raises(InputError, match="exceeds limit of 178956970 pixels"):
        pixels(png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:], 8, 3, "x")

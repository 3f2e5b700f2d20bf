"""7z archives, as the publisher of Sketchy gives."""

import io
import sys

import numpy as np
import pytest

from srwm_smt import InputError
from srwm_smt.data import archives
from tests.data.test_published import read
from tests.helpers import damaged, encoded, pattern, write_files

py7zr = pytest.importorskip("py7zr")

ARCHIVE = "sketchy/rendered_256x256.7z"
SKETCHY = {
    f"256x256/{kind}/{category}/n{i}.png": encoded(pattern(3 * k + c, i))
    for k, kind in enumerate(["sketch/tx_000100000000", "sketch/tx_000000000000", "photo/tx_0"])
    for c, category in enumerate(["ant", "bee", "car_(sedan)"])
    for i in range(2)
}


def packed(files, **options):
    with py7zr.SevenZipFile(file := io.BytesIO(), "w", **options) as archive:
        for name, content in files.items():
            archive.writestr(content, name)
    return file.getvalue()


def test_sketchy_reads_the_same_packed_and_unpacked(tmp_path, monkeypatch):
    write_files(tmp_path, {ARCHIVE: packed(SKETCHY)})
    found = read("sketchy", tmp_path, 8)
    assert {name: len(x) for name, x in found.items()} == {"ant": 2, "bee": 2, "car_(sedan)": 2}

    monkeypatch.setitem(sys.modules, "py7zr", None)
    write_files(tmp_path, {ARCHIVE: packed(SKETCHY)})
    with pytest.raises(InputError, match=r"pip install py7zr.*unpack it yourself"):
        read("sketchy", tmp_path, 9)
    write_files(tmp_path / "sketchy", SKETCHY)
    np.testing.assert_equal(read("sketchy", tmp_path, 8), found)


def test_every_file_keeps_its_name_and_content(tmp_path):
    files = {"b/é.txt": b"one", "a/empty": b"", "a/z": b"two" * 999}
    write_files(tmp_path, {"set": packed(files | {"a/.hidden": b"no"})})
    with archives.open_files(tmp_path / "set") as listed:
        assert {str(file.path): file.read() for file in listed} == files


def test_a_damaged_archive_gives_the_right_files_or_an_error_that_names_it(tmp_path):
    content, rng, messages = packed(SKETCHY), np.random.default_rng(0), []
    for _ in range(40):
        (path := tmp_path / "set.7z").write_bytes(damaged(rng, content))
        try:
            with archives.open_files(path) as listed:
                assert {str(file.path): file.read() for file in listed} == SKETCHY
        except InputError as error:
            messages.append(str(error))
    assert messages
    assert all(str(path) in message for message in messages)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a file of more than 1,000 bytes"),
        ({"password": "x"}, "has a password"),
        ({"password": "x", "header_encryption": True}, "has a password"),
    ],
)
def test_an_archive_that_is_too_large_or_locked_is_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.setattr(archives, "LARGEST_FILE", 1000)
    write_files(tmp_path, {"set.7z": packed({"a": bytes(1001)}, **options)})
    with pytest.raises(InputError, match=message), archives.open_files(tmp_path / "set.7z"):
        pass

"""Single images, and a user's folder of them."""

import io
import shutil
import tarfile
import unicodedata
import zipfile

import numpy as np
import pytest
from PIL import Image

from srwm_smt import InputError
from srwm_smt.data import folders, image_folders, image_sets, splits
from srwm_smt.data.images import pixels
from tests.helpers import encoded, pattern, pattern_files, write_files

GREY = np.kron([[0, 255], [255, 255]], np.ones((8, 8))).astype(np.uint8)  # One black corner.
PICTURE = Image.fromarray(GREY)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # A camera held upright.
    return encoded(PICTURE.rotate(90), "JPEG", exif=exif, quality=100)


def clear_palette():
    picture = Image.fromarray(GREY // 255)
    picture.putpalette([0, 0, 0, 9, 9, 9])
    return encoded(picture, transparency=1)


SAME_PICTURE = {
    **{kind: encoded(GREY, kind) for kind in ("PNG", "BMP", "GIF", "TIFF", "PPM")},
    "webp": encoded(GREY, "WEBP", lossless=True),
    "one bit": encoded(PICTURE.convert("1")),
    "cmyk": encoded(PICTURE.convert("CMYK"), "JPEG", quality=100),
    "exif": turned(),
    "ink on nothing": encoded(np.dstack([0 * GREY] * 3 + [255 - GREY])),
    "grey and alpha": encoded(np.dstack([0 * GREY, 255 - GREY])),
    "clear palette": clear_palette(),
    "float tiff": encoded(GREY.astype(np.float32) / 255, "TIFF"),
    "pillow": PICTURE,
    "fractions": GREY[..., None] / 255,
    "bool": GREY > 0,
    "lists": GREY.tolist(),
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("form", SAME_PICTURE)
def test_every_form_of_a_picture_reads_the_same(form, channels):
    found = pixels(SAME_PICTURE[form], 16, channels, "it")
    assert (found.shape, found.dtype) == ((16, 16, channels), np.uint8)
    assert abs(found.astype(int) - GREY[..., None]).max() <= 2


def test_sixteen_bits_are_scaled_and_any_size_is_averaged_down():
    assert (pixels(encoded(np.full((5, 9), 100 * 257, np.uint16)), 4, 1, "it") == 100).all()
    stripes = np.tile(np.uint8([0, 200]), (30, 32))
    assert abs(pixels(stripes, 4, 1, "it").astype(int) - 100).max() <= 5


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"<html>", "not an image"),
        (encoded(pattern(0, 0))[:200], "truncated"),
        ("no/such.png", "No such file"),
        (np.zeros((3, 16, 16)), r"\[3, 16, 16\]"),
        (np.full((4, 4), 200.0), "from 0 to 1"),
        (np.full((4, 4), np.nan), "from 0 to 1"),
    ],
    ids=range(6),
)
def test_a_bad_image_is_named(image, cause):
    with pytest.raises(InputError, match=f"cat.png .*{cause}"):
        pixels(image, 16, 3, "cat.png")


def read(source):
    found, rows = image_sets.decode(image_folders.reader(source), 16, 3)
    return {name: found[members].tolist() for name, members in rows.items()}


EXPECTED = {f"c{c}": [pattern(c, i).tolist() for i in range(2)] for c in range(3)}


@pytest.mark.parametrize("kind", ["", "zip", "gztar", "tar"])
def test_a_folder_reads_the_same_packed_or_not(tmp_path, kind):
    files = {f"photos/all/{name}": content for name, content in pattern_files(3, 2).items()}
    files["photos/all/c1/more/1.BMP"] = encoded(pattern(1, 1), "BMP")
    del files["photos/all/c1/1.png"]
    clutter = ["__MACOSX/c0/0.png", "photos/all/c0/._0.png", "photos/all/.ipynb_checkpoints/0.png"]
    files |= dict.fromkeys([*clutter, "photos/all/c2/Thumbs.db"], b"junk")
    files |= {"photos/all/c0/notes.txt": b"hello", "photos/cover.png": encoded(GREY)}
    source = write_files(tmp_path / "files", files)
    if kind:
        source = tmp_path / shutil.make_archive(str(tmp_path / "packed"), kind, source)
    with pytest.warns(UserWarning, match="Skipped 2 of 8 files.*notes.txt"):
        assert read(source) == EXPECTED


def test_links_are_followed_but_not_in_circles(tmp_path):
    write_files(tmp_path / "all", pattern_files(3, 2))
    (tmp_path / "all/c2").rename(tmp_path / "elsewhere")
    (tmp_path / "all/c2").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "all/c0/up").symlink_to(tmp_path / "all")
    assert read(tmp_path / "all") == EXPECTED


def test_the_cache_is_used_until_a_file_changes(tmp_path, monkeypatch):
    write_files(tmp_path, pattern_files(3, 2))
    read(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(image_sets, "_write")
        assert read(tmp_path) == EXPECTED
    write_files(tmp_path, {"c0/0.png": encoded(pattern(5, 5))})
    assert read(tmp_path)["c0"][0] == pattern(5, 5).tolist()


def packed(kind):
    file, files = io.BytesIO(), pattern_files(3, 2)
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=file, mode="w:gz") as archive:
            for name, content in files.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return file.getvalue()


DAMAGE = {
    "cut": lambda content: content[: len(content) // 2],
    "last bytes cut": lambda content: content[:-6],
    "one byte": lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
    "foreign": lambda content: b"<html>Sign in</html>",
    "empty": lambda content: b"",
}


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_archive_is_named_and_leaves_no_cache(tmp_path, monkeypatch, kind, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_files(tmp_path, {f"photos.{kind}": DAMAGE[damage](packed(kind))})
    with pytest.raises(InputError, match=f"photos.{kind} cannot be read"):
        read(tmp_path / f"photos.{kind}")
    assert not list(folders.cache_dir().glob("decoded/*"))


def test_a_damaged_image_is_named_and_leaves_no_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_files(tmp_path / "all", pattern_files(3, 2) | {"c2/1.png": encoded(pattern(2, 1))[:99]})
    with pytest.raises(InputError, match=r"c2/1\.png cannot be read"):
        read(tmp_path / "all")
    assert not list(folders.cache_dir().glob("decoded/*"))


def test_images_with_no_class_folders_are_refused(tmp_path):
    with pytest.raises(InputError, match="needs a subfolder for each"):
        read(write_files(tmp_path, {"0.png": encoded(GREY)}))


def test_split_folders_are_kept_and_may_not_share_a_class(tmp_path):
    names = ["Train/a", "Train/b", "val/c", "test/d"]
    write_files(tmp_path, {f"{name}/0.png": encoded(GREY) for name in names})
    split = image_folders.reader(tmp_path).split
    expected = {"train": ["train/a", "train/b"], "valid": ["valid/c"], "test": ["test/d"]}
    assert split(list(read(tmp_path))) == expected
    write_files(tmp_path, {"test/a/0.png": encoded(GREY)})
    with pytest.raises(InputError, match="'a' under both train and test"):
        split(list(read(tmp_path)))


def test_accents_have_one_spelling(tmp_path):
    names = [unicodedata.normalize("NFD", "café"), "tea"]
    write_files(tmp_path, {f"{name}/0.png": encoded(GREY) for name in names})
    assert list(read(tmp_path)) == [unicodedata.normalize("NFC", "café"), "tea"]


def test_a_split_by_hash_depends_on_the_names_alone():
    names = [f"c{i}" for i in range(20)]
    split = splits.by_hash(names, 3, 4)
    assert split == splits.by_hash(names[::-1], 3, 4)
    assert [len(split[x]) for x in image_sets.SPLITS] == [13, 3, 4]
    assert {name for part in split.values() for name in part} == set(names)

import gzip
import json
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from srwm_smt import InputError
from srwm_smt.data import image_sets, published, splits
from tests.helpers import encoded, pattern, write_files


def read(name, data_dir, size):
    found, rows = image_sets.decode(published.reader(name, data_dir), size, 3)
    return {name: np.array(found[members]) for name, members in rows.items()}


def idx(array):
    sizes = b"".join(size.to_bytes(4) for size in array.shape)
    return bytes([0, 0, 8, array.ndim]) + sizes + array.astype(np.uint8).tobytes()


DIGITS = np.random.default_rng(0).integers(256, size=(3, 28, 28))
MNIST = {
    f"{part}-{kind}-ubyte.gz": gzip.compress(idx(array))
    for part in ("train", "t10k")
    for kind, array in (("images-idx3", DIGITS), ("labels-idx1", np.array([7, 2, 7])))
}


@pytest.mark.parametrize("unpacked", [False, True])
def test_mnist(tmp_path, unpacked):
    files = {x[:-3]: gzip.decompress(y) for x, y in MNIST.items()} if unpacked else MNIST
    write_files(tmp_path / "mnist", files)
    assert (read("mnist", tmp_path, 28)["7"][..., 0] == DIGITS[[0, 2, 0, 2]]).all()


@pytest.mark.parametrize(
    "content", [idx(DIGITS)[:-1], gzip.compress(idx(DIGITS))[:-9], b"", b"hi"], ids=range(4)
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    write_files(tmp_path / "mnist", MNIST | {"t10k-images-idx3-ubyte.gz": content})
    with pytest.raises(InputError, match=r"t10k-images-idx3-ubyte\.gz .*cut short"):
        read("mnist", tmp_path, 28)


PHOTO = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
RECORD = bytes([1, 0]) + PHOTO.transpose(2, 0, 1).tobytes()
CIFAR = {
    "train.bin": RECORD * 2,
    "test.bin": RECORD,
    "coarse_label_names.txt": b"fish\r\ntrees\r\n\r\n",
    "fine_label_names.txt": b"oak\n",
}


def test_cifar100_and_its_faults(tmp_path):
    folder = write_files(tmp_path / "cifar100/cifar-100-binary", CIFAR)
    assert (read("fc100", tmp_path, 32)["trees/oak"] == [PHOTO] * 3).all()
    with pytest.raises(InputError, match="cifar-100-binary is not all of CIFAR-100: it lacks aq"):
        published.reader("fc100", tmp_path).split(["trees/oak"])
    write_files(folder, {"test.bin": RECORD[:-1]})
    with pytest.raises(InputError, match=r"test\.bin is cut short"):
        read("fc100", tmp_path, 32)


@pytest.mark.parametrize(
    "table",
    [
        b"filename,label\nn1a.jpg,n1\nn1b.jpg,n1\n",
        b'\xef\xbb\xbf"Filename";"Label"\r\n"n1a.jpg";"n1"\r\n"n1b.jpg";"n1"\r\n;\r\n',
        "filename\tlabel\rn1a.jpg\tn1\rn1b.jpg\tn1".encode("utf-16"),
        b"label,filename\nn1,n1a.jpg\nn1,n1b.jpg\n",
        b"sep=;\nfilename;label\nn1a.jpg;n1\n\nn1b.jpg;n1\n",
        b'filename, label\n"n1a.jpg", "n1"\n"n1b.jpg", "n1"\n',
        b",filename,label\n0,n1a.jpg,n1\n1,n1b.jpg,n1\n",
        b"n1a.jpg,n1\nn1b.jpg,n1\n",
    ],
    ids=["plain", "spreadsheet", "utf-16", "swapped", "sep", "spaces", "indexed", "no header"],
)
def test_miniimagenet_and_a_missing_image(tmp_path, table):
    files = {"train.csv": table, "val.csv": b"filename,label\n", "test.csv": b"filename,label\n"}
    files |= {f"images/n1{x}.jpg": encoded(pattern(0, i)) for i, x in enumerate("ab")}
    write_files(tmp_path / "miniimagenet", files)
    assert (read("miniimagenet", tmp_path, 16)["n1"] == [pattern(0, 0), pattern(0, 1)]).all()
    (tmp_path / "miniimagenet/images/n1b.jpg").unlink()
    with pytest.raises(InputError, match=r"train\.csv has .*n1b\.jpg.*image is missing"):
        read("miniimagenet", tmp_path, 16)


@pytest.mark.parametrize("name", ["omniglot", "miniimagenet", "fc100"])
def test_a_missing_or_foreign_archive_is_named(tmp_path, name):
    publication = published.PUBLICATIONS[name]
    with pytest.raises(InputError, match=f"{publication.files[0]} does not exist. Put it there"):
        read(name, tmp_path, 16)
    other = shutil.make_archive(
        str(tmp_path / "x"), "zip", write_files(tmp_path / "x", {"a": b"a"})
    )
    write_files(
        tmp_path / publication.folder,
        dict.fromkeys(publication.files, (tmp_path / other).read_bytes()),
    )
    with pytest.raises(InputError, match=f"{publication.files[0]} is not "):
        read(name, tmp_path, 16)


def test_the_splits_are_the_published_ones(real_data):
    def lists(name):
        found = json.loads((real_data("splits") / "splits" / f"{name}.json").read_text())
        return {"train": found["train"], "valid": found["val"], "test": found["test"]}

    characters = {
        split: [f"{a}/{c}" for part in parts.values() for a, found in part.items() for c in found]
        for split, parts in lists("omniglot_vinyals").items()
    }
    fine = {k: [f"{x}/{i}" for x in v for i in range(5)] for k, v in lists("fc100").items()}
    for split, expected in [
        (splits.omniglot, characters),
        (splits.fc100, fine),
        (splits.miniimagenet, lists("miniimagenet_ravi")),
    ]:
        names = [name for part in expected.values() for name in part]
        assert split(names, "it") == {key: sorted(part) for key, part in expected.items()}


@pytest.mark.slow
def test_real_omniglot_is_resized_with_its_greys(real_data):
    data_dir = real_data("omniglot")
    classes = read("omniglot", data_dir, 16)
    assert len(classes) == 1623
    with zipfile.ZipFile(data_dir / "omniglot/images_evaluation.zip") as archive:
        name = min(x for x in archive.namelist() if "ULOG/character03/" in x and x.endswith("png"))
        drawing = Image.open(archive.open(name)).convert("L").resize((16, 16), Image.BILINEAR)
    assert (classes["ULOG/character03"][0, ..., 0] == np.asarray(drawing)).all()
    assert len(np.unique(drawing)) > 10

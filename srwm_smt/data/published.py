"""Published data sets: where their files come from, and how their images are read."""

import collections
import csv
import functools
import gzip
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from srwm_smt.data import archives, splits
from srwm_smt.data.image_sets import Picture, Reader
from srwm_smt.errors import InputError


class Publication(NamedTuple):
    """`files` lie under `url`, and belong in `folder`. With no `url`, `advice` says what to do."""

    folder: str
    files: tuple[str, ...]
    url: str = ""
    advice: str = ""


_SKETCHES = "sketch/tx_000000000000/*/*.png"
PUBLICATIONS = {
    "omniglot": Publication(
        "omniglot",
        ("images_background.zip", "images_evaluation.zip"),
        "https://raw.githubusercontent.com/brendenlake/omniglot/master/python",
    ),
    "miniimagenet": Publication(
        "miniimagenet",
        ("mini-imagenet.zip",),
        advice="ImageNet's terms allow no download without an account. The zip, or its unpacked "
        "folder, holds images/*.jpg and Ravi and Larochelle's train.csv, val.csv and test.csv; "
        "https://github.com/yaoyao-liu/mini-imagenet-tools has the lists.",
    ),
    "fc100": Publication(
        "cifar100", ("cifar-100-binary.tar.gz",), "https://www.cs.toronto.edu/~kriz"
    ),
    "mnist": Publication(
        "mnist",
        tuple(
            f"{part}-{kind}-ubyte.gz"
            for part in ("train", "t10k")
            for kind in ("images-idx3", "labels-idx1")
        ),
        "https://storage.googleapis.com/cvdf-datasets/mnist",
    ),
    "sketchy": Publication(
        "sketchy",
        ("sketchy.zip",),
        advice="Or put the publisher's rendered_256x256.7z, from https://sketchy.eye.gatech.edu, "
        f"in its place, under its own name. Either archive, packed or not, holds {_SKETCHES}.",
    ),
    "tinystories": Publication(
        "tinystories",
        ("TinyStories-train.txt", "TinyStories-valid.txt"),
        "https://huggingface.co/datasets/roneneldan/TinyStories/resolve/main",
    ),
    "shakespeare": Publication(
        "tinyshakespeare",
        ("input.txt",),
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare",
    ),
    "etth1": Publication(
        "ett",
        ("ETTh1.csv",),
        "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/main/ETT-small",
    ),
}
_CIFAR_RECORD = 2 + 3 * 32 * 32


def find(folder: Path, file: str) -> Path | None:
    """The publisher's `file` in `folder`, or what unpacking it there has left."""
    places = [folder / file, folder / re.sub(r"(\.zip|\.tar\.gz|\.gz)$", "", file)]
    if file == "mini-imagenet.zip" and (folder / "train.csv").exists():
        places.append(folder)  # That zip has no folder of its own.
    if file == "sketchy.zip":  # The publisher's is a 7z. Unpacked, it needs no further package.
        places += [folder / x for x in ("256x256", "rendered_256x256", "rendered_256x256.7z")]
    return next((place for place in places if place.exists()), None)


def locate(name: str, data_dir: Path, count: int | None = None) -> list[Path]:
    """The paths of a set's files, or of the first `count`. The error says how to get one."""
    publication, found = PUBLICATIONS[name], []
    for file in publication.files[:count]:
        if not (place := find(data_dir / publication.folder, file)):
            advice = publication.advice or f"`srwm-smt data {name}` downloads it."
            raise InputError(
                f"{data_dir / publication.folder / file} does not exist. Put it there, or choose "
                f"another data folder with --data_dir. {advice}"
            )
        found.append(place)
    return found


def _named(files: Sequence[archives.File], name: str, source: Path) -> archives.File:
    for file in files:
        if file.path.name.lower() == name:
            return file
    raise InputError(f"{source} is not the publisher's archive: it holds no {name}.")


def _lines(file: archives.File) -> list[str]:
    content = file.read()
    text = content.decode(json.detect_encoding(content), errors="replace")
    return [line.strip() for line in text.splitlines() if line.strip()]


def _rows(table: archives.File) -> Iterator[list[str]]:
    """The filled cells of each row of a CSV file, in lower case."""
    lines = [x for x in map(str.lower, _lines(table)) if not x.startswith("sep=")]
    with archives.reading(table.where):
        dialect = csv.Sniffer().sniff("\n".join(lines[:20]), ",;\t| ")
        for row in csv.reader(lines, dialect, skipinitialspace=True):
            yield [cell.strip() for cell in row if cell.strip()]


def _omniglot(sources: Sequence[Path], stack: ExitStack) -> list[Picture]:
    pictures = []
    for source in sources:
        files = stack.enter_context(archives.open_files(source, "*/character[0-9][0-9]/*.png"))
        if not files:
            raise InputError(f"{source} is not Omniglot: no ALPHABET/characterNN/*.png in it.")
        pictures += [Picture("/".join(x.path.parts[-3:-1]), x.where, x.read) for x in files]
    for name, count in collections.Counter(x.label for x in pictures).items():
        if count != 20:
            raise InputError(f"{name} in {sources[0].parent} must have 20 drawings, got {count}.")
    return pictures


def _miniimagenet(sources: Sequence[Path], stack: ExitStack) -> Iterator[Picture]:
    files = stack.enter_context(archives.open_files(sources[0]))
    by_name = {file.path.name.lower(): file for file in files}
    for table in (_named(files, f"{x}.csv", sources[0]) for x in ("train", "val", "test")):
        for row in (row for row in _rows(table) if row and "filename" not in row):
            name = next((x for x in row if "." in x), "")
            label = next((x for x in row if x != name and not x.isdigit()), "")  # Not a row number.
            if name not in by_name or not label:
                problem = "whose image is missing" if name and label else "not filename,label"
                raise InputError(f"{table.where} has the row {row}, {problem}.")
            yield Picture(label, by_name[name].where, by_name[name].read)


def _cifar100(sources: Sequence[Path], stack: ExitStack) -> Iterator[Picture]:
    files = stack.enter_context(archives.open_files(sources[0]))
    named = functools.partial(_named, files, source=sources[0])
    coarse, fine = (_lines(named(f"{kind}_label_names.txt")) for kind in ("coarse", "fine"))
    for file in (named("train.bin"), named("test.bin")):
        content = np.frombuffer(file.read(), np.uint8)
        if not len(content) or len(content) % _CIFAR_RECORD:
            raise InputError(f"{file.where} is cut short: a record has {_CIFAR_RECORD} bytes.")
        records = content.reshape(-1, _CIFAR_RECORD)
        if records[:, 0].max() >= len(coarse) or records[:, 1].max() >= len(fine):
            raise InputError(f"{file.where} has a label that is not in *_label_names.txt.")
        for record in records:
            image = record[2:].reshape(3, 32, 32).transpose(1, 2, 0)
            yield Picture(f"{coarse[record[0]]}/{fine[record[1]]}", file.where, image.copy)


def read_idx(path: Path, rank: int) -> np.ndarray:
    """An IDX file of bytes with `rank` axes, as MNIST's are, gzipped or not."""
    with archives.reading(path), path.open("rb") as file:
        is_packed = file.peek().startswith(b"\x1f\x8b")
        content = (gzip.GzipFile(fileobj=file) if is_packed else file).read(archives.LARGEST_FILE)
    start = 4 + 4 * rank
    shape = [int.from_bytes(content[i : i + 4]) for i in range(4, start, 4)]
    if content[:4] != bytes([0, 0, 8, rank]) or len(content) != start + math.prod(shape):
        raise InputError(f"{path} is cut short, too large, or not an IDX file with {rank} axes.")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _mnist(sources: Sequence[Path], _: ExitStack) -> Iterator[Picture]:
    for image_file, label_file in zip(sources[::2], sources[1::2], strict=True):
        digits, labels = read_idx(image_file, 3), read_idx(label_file, 1)
        if len(digits) != len(labels):
            raise InputError(f"{image_file} has {len(digits)} images for {len(labels)} labels.")
        for digit, label in zip(digits, labels, strict=True):
            yield Picture(str(label), str(image_file), digit.copy)


def _sketchy(sources: Sequence[Path], stack: ExitStack) -> list[Picture]:
    files = stack.enter_context(archives.open_files(sources[0], _SKETCHES))
    if len({file.path.parent.name for file in files}) < 3:
        raise InputError(f"{sources[0]} is not Sketchy: it lacks categories of {_SKETCHES}.")
    return [Picture(file.path.parent.name, file.where, file.read) for file in files]


IMAGE_SETS: dict[str, tuple[Callable, Callable]] = {
    "omniglot": (_omniglot, splits.omniglot),
    "miniimagenet": (_miniimagenet, splits.miniimagenet),
    "fc100": (_cifar100, splits.fc100),
    "mnist": (_mnist, lambda names, where: None),
    "sketchy": (_sketchy, lambda names, where: None),
}


def reader(name: str, data_dir: Path) -> Reader:
    """The reader of one of `IMAGE_SETS`."""
    sources, (listing, split) = locate(name, data_dir), IMAGE_SETS[name]
    where = " with ".join(map(str, sources))
    return Reader(
        name,
        sources,
        functools.partial(listing, sources),
        functools.partial(split, where=where),
        grey=name in ("omniglot", "mnist", "sketchy"),
    )

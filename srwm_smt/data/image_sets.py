"""Labelled images: decoded once into the cache, then read by class."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from srwm_smt.data import folders, images
from srwm_smt.errors import InputError

SPLITS = ("train", "valid", "test")
_DECODED_AT_ONCE = 256


class Picture(NamedTuple):
    """`read` returns anything that `images.pixels` takes, and `where` names it in an error."""

    label: str
    where: str
    read: Callable[[], Any]


@dataclasses.dataclass(frozen=True)
class Reader:
    """A data set, before any of it is read.

    Attributes:
        kind: part of the cache key.
        sources: its files and folders.
        listing: yields their images, and leaves the archives that it opens on the stack.
        split: class names → those of each split; None if the set has no split of its own.
        grey: whether the images are greyscale.
        is_users: whether they are a user's own, and so may have any depth.
    """

    kind: str
    sources: Sequence[Path]
    listing: Callable[[contextlib.ExitStack], Iterable[Picture]]
    split: Callable[[Sequence[str]], dict[str, list[str]] | None]
    grey: bool = False
    is_users: bool = False


def class_rows(counts: Mapping[str, int]) -> dict[str, range]:
    """The rows of each class, where each follows the one before."""
    bounds = itertools.pairwise(itertools.accumulate(counts.values(), initial=0))
    return {name: range(*bound) for name, bound in zip(counts, bounds, strict=True)}


def decode(reader: Reader, size: int, channels: int) -> tuple[np.ndarray, dict[str, range]]:
    """Returns memory-mapped pixels [N, size, size, channels or 1], and each class's rows."""
    channels = 1 if reader.grey else channels

    def write(folder: Path) -> None:
        folder.mkdir()
        classes = collections.defaultdict(list)
        with contextlib.ExitStack() as stack:
            with warnings.catch_warnings(
                record=True, action="always", category=UserWarning
            ) as noted:
                for picture in reader.listing(stack):
                    classes[picture.label].append(picture)
            pictures = list(itertools.chain(*classes.values()))
            white = images.white_level(x.read() for x in pictures) if reader.is_users else 65535
            _write(pictures, folder / "pixels", size, channels, white)
        (folder / "classes.json").write_text(json.dumps({k: len(x) for k, x in classes.items()}))
        notes = [str(x.message) for x in noted if x.category is UserWarning]
        (folder / "notes.json").write_text(json.dumps(notes))

    cached = folders.cached(reader.sources, f"images-2-{reader.kind}-{size}-{channels}", write)
    for note in json.loads((cached / "notes.json").read_text()):
        warnings.warn(note, stacklevel=2)
    rows = class_rows(json.loads((cached / "classes.json").read_text()))
    return np.memmap(cached / "pixels", np.uint8, "r").reshape(-1, size, size, channels), rows


def _write(pictures: Sequence[Picture], path: Path, size: int, channels: int, white: int) -> None:
    one_at_a_time = threading.Lock()

    def convert(picture: Picture) -> bytes:
        with one_at_a_time:  # Read only now, so that few files are in memory.
            content = picture.read()
        return images.pixels(content, size, channels, picture.where, white).tobytes()

    with (
        path.open("wb") as out,
        concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool,
        tqdm(desc="decoding", total=len(pictures), unit="image", delay=2, mininterval=2) as bar,
    ):
        for start in range(0, len(pictures), _DECODED_AT_ONCE):
            part = pictures[start : start + _DECODED_AT_ONCE]
            out.writelines(pool.map(convert, part))
            bar.update(len(part))


def _mark(item: np.ndarray) -> str:
    return hashlib.blake2b(item.tobytes(), digest_size=8).hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class ImageSet:
    """Some classes of a decoded set. Its items are numbered from 0, class after class.

    Attributes:
        title: names the set and the split in a message.
        pixels: [N, S, S, C or 1] uint8, or in their place features [N, C].
        classes: the rows of `pixels` that each class has.
        channels: C.
        turns: 4 makes each quarter turn of a class a class of its own; else 1.
        invert: whether to swap black and white.
    """

    title: str
    pixels: np.ndarray
    classes: Mapping[str, range]
    channels: int
    turns: int = 1
    invert: bool = False

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """The size of each class, turned ones included."""
        return np.tile([len(rows) for rows in self.classes.values()], self.turns).astype(int)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """The first item of each class."""
        return np.cumsum(self.counts) - self.counts

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        return np.concatenate([np.arange(r.start, r.stop) for r in self.classes.values()])

    def __len__(self) -> int:
        return int(self.counts.sum())

    def __getitem__(self, items: np.ndarray) -> np.ndarray:
        """Item numbers [...] → [..., S, S, C] uint8."""
        turns, rows = np.divmod(items, len(self._rows))
        found = np.asarray(self.pixels)[self._rows[rows]]
        for turn in range(1, self.turns):
            found[turns == turn] = np.rot90(found[turns == turn], turn, axes=(1, 2))
        found = 255 - found if self.invert else found
        return found if found.shape[-1] == self.channels else found.repeat(self.channels, axis=-1)

    def marks(self) -> set[str]:
        """Digests by which `unseen` knows these classes again, whatever their names."""
        firsts = (self.pixels[rows[0]] for rows in self.classes.values())
        return {_mark(x) for x in firsts if np.ptp(x)}

    def unseen(self, seen: set[str], ways: int) -> "ImageSet":
        """Less the classes that hold an example with one of the `seen` marks. `ways` must stay."""
        classes = {
            name: rows
            for name, rows in self.classes.items()
            if seen.isdisjoint(_mark(self.pixels[i]) for i in rows)
        }
        if lost := len(self.classes) - len(classes):
            problem = f"{lost} classes of {self.title} have the same examples as an earlier split's"
            if len(classes) * self.turns < ways:
                raise InputError(f"{problem}. Too few others are left: hold out new classes.")
            warnings.warn(f"{problem}, and are left out.", stacklevel=1)
        return dataclasses.replace(self, classes=classes)

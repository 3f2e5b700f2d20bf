"""A source of examples by class: its fields, and how it is read and divided into splits."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import NonNegativeInt

from srwm_smt import fields
from srwm_smt.data import feature_tables, image_folders, image_sets, published, splits, tfds
from srwm_smt.data.given_examples import GivenExamples
from srwm_smt.data.image_sets import SPLITS, ImageSet, Reader
from srwm_smt.errors import InputError, unknown_name


class ClassSource(fields.Section):
    """A published set of images, a user's folder of them, or a user's features."""

    name: str = ""
    """A data set. With neither this nor a path in `second_data`, a stream has one segment."""
    path: fields.Path = ""
    """In its place, your own folder of images, or your own features in a table or an array."""
    label: str = "label"
    """The column of a table of features that holds each row's class."""
    decimal: Literal["", ".", ","] = ""
    """That table's decimal mark. Empty detects it."""
    encoding: str = ""
    """Its Python codec name, such as `cp1251`. Empty detects it."""
    columns: Annotated[tuple[str, ...], fields.MEASURED] = ()
    """Its features. Empty takes a column of lists, or else every measurement; `*` takes every
    column of numbers but `id` and `index`."""
    class_depth: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The levels of folders that name a class. 0 takes one, and refuses it if it has several."""
    rotations: bool = False
    """Quarter turns are new classes."""
    invert: bool = False
    """Swaps black and white."""
    mirror: bool = False
    """Lets `pretrain` flip images."""
    valid_classes: NonNegativeInt = 0
    """How many of a folder's classes validate. 0 takes a fifth."""
    test_classes: NonNegativeInt = 0
    """How many of a folder's classes test. 0 takes a fifth."""

    @property
    def is_folder(self) -> bool:
        """Whether `path` is the data itself, and not where tensorflow-datasets keeps its sets."""
        return bool(self.path) and not self.name.startswith(tfds.PREFIX)

    @property
    def is_table(self) -> bool:
        """Whether `path` is a file of features."""
        return feature_tables.is_features(Path(self.path))

    @property
    def is_published(self) -> bool:
        return not self.path and self.name in published.IMAGE_SETS

    @property
    def title(self) -> str:
        """Names it in a message."""
        return self.path if self.is_folder else self.name

    @property
    def short_name(self) -> str:
        """Names it in a metric."""
        return "folder" if self.is_folder else tfds.short_name(self.name)

    def sets(
        self,
        data_dir: Path,
        given: GivenExamples | None,
        *,
        size: int,
        channels: int,
        features: int,
        ways: int,
        embed: Callable[[np.ndarray, bool], np.ndarray] | None = None,
        tests_only: bool = False,
    ) -> dict[str, ImageSet]:
        """The classes of each split.

        Args:
            data_dir: where published sets are.
            given: the examples that a program passed, if `name` says so.
            size: the side of an image.
            channels: of an image.
            features: how many each example must have, or 0 for images.
            ways: the classes in an episode.
            embed: (pixels, whether to invert them) → features to stand in their place.
            tests_only: makes every class a test class.
        """
        items, rows, own_split = self._read(data_dir, given, size, channels)
        items = embed(items, self.invert) if embed else items
        if (found := items.shape[1] if items.ndim == 2 else 0) != features:
            raise InputError(
                f"{self.title} has {found or 'no'} features; the model has {features}."
            )
        turns = 4 if self.rotations and not features else 1
        parts = {"test": sorted(rows)} if tests_only else self._split(own_split, rows, ways, turns)
        return {
            split: ImageSet(
                f"the {split} split of {self.title}",
                items,
                {name: rows[name] for name in members},
                features or channels,
                turns,
                invert=self.invert and not features,
            )
            for split, members in parts.items()
        }

    def _read(
        self, data_dir: Path, given: GivenExamples | None, size: int, channels: int
    ) -> tuple[np.ndarray, dict[str, range], splits.Split | None]:
        """Its pixels or features, each class's rows, and its own split if it has one."""
        if self.name == GivenExamples.NAME:
            if not given:
                raise InputError(
                    "This run's examples came from Python. Pass them to `load` as data=."
                )
            return given.items, given.rows, given.split
        if self.is_table:
            return *feature_tables.read(self), None
        reader = self._reader(data_dir)
        pixels, rows = image_sets.decode(reader, size, channels)
        return pixels, rows, reader.split(list(rows))

    def _reader(self, data_dir: Path) -> Reader:
        if self.is_folder:
            return image_folders.reader(Path(self.path), self.class_depth)
        if self.name.startswith(tfds.PREFIX):
            return tfds.reader(self.name, Path(self.path) if self.path else tfds.home(data_dir))
        if not self.is_published:
            raise unknown_name("data set", self.name, [*published.IMAGE_SETS, f"{tfds.PREFIX}NAME"])
        return published.reader(self.name, data_dir)

    def _split(
        self, own: splits.Split | None, rows: dict[str, range], ways: int, turns: int
    ) -> splits.Split:
        """Its `own` split, with any part that this lacks taken from the training classes."""
        own = own or {"train": list(rows)}
        counts = {"valid": self.valid_classes, "test": self.test_classes}
        if any(count and own.get(split) for split, count in counts.items()):
            raise InputError(
                f"{self.title} has its own split, so valid_classes and test_classes must be 0; "
                f"got {self.valid_classes} and {self.test_classes}."
            )
        if all(own.get(split) for split in counts):
            return own
        least, classes = -(-ways // turns), own["train"]
        usual = max(len(classes) // 5, least)
        valid, test = (0 if own.get(split) else count or usual for split, count in counts.items())
        if len(classes) < valid + test + least:
            raise InputError(
                f"{self.title} has {len(classes)} classes, and {ways}-way episodes need at least "
                f"{least} to train, {valid} more to validate and {test} more to test. Add classes, "
                "or lower episode.ways."
            )
        found = splits.by_hash(classes, valid, test)
        return {split: found[split] or own[split] for split in SPLITS}

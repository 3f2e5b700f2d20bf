"""Labelled images or features that a program hands to `train`, for few-shot learning."""

import collections
import hashlib
import itertools
import os
from typing import Any

import numpy as np
from PIL import Image

from srwm_smt.data import batches, feature_tables, images
from srwm_smt.data.image_sets import class_rows
from srwm_smt.errors import InputError

_MOST_FROM_AN_ITERATOR = 100_000


def _is_sorted(labels: list[str]) -> bool:
    return len(list(itertools.groupby(labels))) == len(set(labels))


class GivenExamples:
    """The sources, read once: episodes draw from all of a class's examples.

    Attributes:
        items: uint8 [N, S, S, C], or features [N, F], class after class.
        rows: those of each class.
        split: the classes of each split that was given.
        features: F, or 0 for images.
    """

    NAME = "python"
    """The `data.name` of such a run."""

    def __init__(self, data: Any, size: int, channels: int) -> None:
        classes: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self.split, self._digests = dict[str, list[str]](), dict[str, str]()
        for split, source in batches.by_split(data).items():
            where, total = f"data[{split!r}]", hashlib.sha256()
            labels = []
            is_arrays, examples = batches.is_arrays(source), batches.examples(source, where)
            for x, label in itertools.islice(
                examples, None if is_arrays else _MOST_FROM_AN_ITERATOR
            ):
                if label is None or np.ndim(label):
                    raise InputError(f"{where} must give one label with each example.")
                if not isinstance(x, str | bytes | os.PathLike | Image.Image) and np.ndim(x) == 1:
                    item = feature_tables.vectors([x], where)[0]
                else:
                    item = images.pixels(x, size, channels, f"An image of {where}")
                classes[f"{split}/{label}"].append(item)
                labels.append(str(label))
                total.update(ascii(str(label)).encode() + item.tobytes())
            if next(examples, None) and _is_sorted(labels):
                raise InputError(
                    f"{where} is sorted by label, and goes on past the {len(labels)} examples that "
                    "are read of an iterator. Shuffle it, or pass arrays."
                )
            self.split[split] = sorted(x for x in classes if x.startswith(f"{split}/"))
            if not self.split[split]:
                raise InputError(f"{where} holds no examples. A generator can be read only once.")
            self._digests |= {where: total.hexdigest()} if is_arrays else {}
        if len(shapes := {x.shape for group in classes.values() for x in group}) > 1:
            raise InputError(f"The examples of data must have one shape; got {sorted(shapes)}.")
        self.items = np.stack([x for group in classes.values() for x in group])
        self.rows = class_rows({name: len(x) for name, x in classes.items()})
        self.features = self.items.shape[1] if self.items.ndim == 2 else 0

    def check_labels_differ(self) -> None:
        """Raises on a label that two splits have: it may name one class, or two."""
        homes: dict[str, str] = {}
        for split, _, label in (x.partition("/") for names in self.split.values() for x in names):
            if homes.setdefault(label, split) != split:
                raise InputError(
                    f"data has the same label, {label!r}, in {homes[label]} and in {split}. "
                    "Few-shot learning tests on new classes: give each class a label of its own, "
                    "or pass one source and let its classes be divided."
                )

    def digests(self) -> dict[str, str]:
        """Of each source that is arrays, by its name in a message."""
        return self._digests

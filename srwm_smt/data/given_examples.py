"""Labelled images or features that a program hands to `train`, for few-shot learning."""

import collections
import hashlib
import itertools
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image

from srwm_smt.data import batches, feature_tables, images
from srwm_smt.data.image_sets import class_rows
from srwm_smt.errors import InputError

_MOST_FROM_AN_ITERATOR = 100_000


class GivenExamples:
    """The three sources, read once: episodes draw from all of a class's examples.

    Attributes:
        items: uint8 [N, S, S, C], or features [N, F], class after class.
        rows: those of each class.
        split: the classes of each split.
        features: F, or 0 for images.
    """

    NAME = "python"
    """The `data.name` of such a run."""

    def __init__(self, data: Any, size: int, channels: int) -> None:
        classes: dict[str, list[np.ndarray]] = collections.defaultdict(list)
        self.split, self._digests = dict[str, list[str]](), dict[str, str]()
        for split, source in batches.by_split(data).items():
            where, total = f"data[{split!r}]", hashlib.sha256()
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
                total.update(ascii(str(label)).encode() + item.tobytes())
            if next(examples, None):
                warnings.warn(f"Took the first {_MOST_FROM_AN_ITERATOR} of {where}.", stacklevel=1)
            self.split[split] = sorted(x for x in classes if x.startswith(f"{split}/"))
            if not self.split[split]:
                raise InputError(f"{where} holds no examples. A generator can be read only once.")
            self._digests |= {where: total.hexdigest()} if is_arrays else {}
        if len(shapes := {x.shape for group in classes.values() for x in group}) > 1:
            raise InputError(f"The examples of data must have one shape; got {sorted(shapes)}.")
        trained = {x.partition("/")[2] for x in self.split["train"]}
        if shared := sorted(trained & {x.partition("/")[2] for x in self.split["test"]}):
            message = f"data has the label {shared[0]!r} in train and in test. Unless it names two"
            warnings.warn(f"{message} classes, the test is not of new classes.", stacklevel=1)
        self.items = np.stack([x for group in classes.values() for x in group])
        self.rows = class_rows({name: len(x) for name, x in classes.items()})
        self.features = self.items.shape[1] if self.items.ndim == 2 else 0

    def digests(self) -> dict[str, str]:
        """Of each source that is arrays, by its name in a message."""
        return self._digests

"""A user's labels, and the classes that stand for them."""

import collections
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from srwm_smt.errors import InputError

_PYTORCH_MASK = -100
_RARE = 8


def check_masks(found: Collection[int], where: str, remedy: str) -> None:
    """Raises if the negative ones among a step's labels look like classes, and not like a mask."""
    negative = sorted(x for x in found if x < 0)
    if len({*negative} - {_PYTORCH_MASK}) > 1 or (negative and len(found) - len(negative) < 2):
        shown = ", ".join(map(str, sorted(found)[:8]))
        raise InputError(
            f"{where} has the labels {shown}, and at every step a negative one means 'not scored'. "
            f"If all are classes, {remedy}"
        )


def measured(
    counts: collections.Counter, task: Mapping[str, Any], is_whole: bool, where: str
) -> dict[str, Any]:
    """`labels` and `classes`, from how often each label is seen, unless the config has set them.

    `labels` stays empty where a class is its own label. The data `is_whole` if no more can come.
    """
    if len({type(x) for x in counts}) > 1:
        raise InputError(f"{where} mixes kinds of label: {list(counts)[:8]}. Use one kind.")
    labels, classes, per_step = sorted(counts), task["classes"], task["targets_per"] != "sequence"
    if given := list(task["labels"]):
        known = {str(x): x for x in labels}  # A flag gives text.
        is_number = type(labels[0]) is int
        labels = [known.get(str(x), int(x) if is_number else x) for x in given]
    elif type(labels[0]) is int and (per_step or labels[0] >= 0):
        if per_step and not classes:
            listed = ",".join(map(str, labels[:8]))
            check_masks(labels, where, f"set task.labels={listed}; if not, set task.classes.")
        # Where some labels are rare, the numbers between them may still come.
        may_grow = not is_whole and min(counts.values()) < _RARE and labels[-1] < 2 * len(labels)
        if per_step or may_grow or labels[-1] < classes or labels[-1] + 1 == len(labels):
            return {"labels": [], "classes": classes or labels[-1] + 1}
    if len(labels) < 2:
        raise InputError(f"{where} has only the label {labels[0]!r}, so there is nothing to learn.")
    return {"labels": labels, "classes": len(labels)}


def encoded(y: np.ndarray, classes: Mapping[Any, int], where: str) -> np.ndarray:
    """Labels → their `classes`, in the same shape. With no `classes`, a label is its own."""
    if not classes and y.dtype.kind != "U":
        return y.astype(np.int64)
    try:
        return np.reshape([classes[x] for x in y.ravel().tolist()], y.shape)
    except KeyError as error:
        raise InputError(
            f"{where} has the label {error.args[0]!r}, which is not among the model's. To train "
            "on it, list every label in task.labels, in a new folder."
        ) from None

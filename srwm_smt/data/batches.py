"""The forms in which `train(data=...)` takes examples: arrays, or an iterable of batches."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from srwm_smt.data.image_sets import SPLITS
from srwm_smt.errors import InputError

_FORMS = (
    "(inputs, targets), {'inputs': …, 'targets': …}, or inputs alone, as an array or as (inputs,)"
)


def by_split(data: Any) -> dict[str, Any]:
    """The source of "train", "valid" and "test", from a mapping or a tuple of the three."""
    if isinstance(data, tuple | list) and len(data) == len(SPLITS):
        data = dict(zip(SPLITS, data, strict=True))
    if not isinstance(data, Mapping) or data.keys() != set(SPLITS):
        got = list(data) if isinstance(data, Mapping) else f"a {type(data).__name__}"
        raise InputError(f"data must map 'train', 'valid' and 'test' to a source each; got {got}.")
    if len({id(source) for source in data.values()}) < len(SPLITS):
        raise InputError("data gives one source to two splits. Each needs examples of its own.")
    return dict(data)


def is_arrays(source: Any) -> bool:
    """Whether a source is one batch that holds all its examples."""
    return isinstance(source, tuple | Mapping) or hasattr(source, "shape")


def pair(batch: Any, where: str) -> tuple[Any, Any]:
    """A batch's inputs [B, ...] and its targets or None. One labelled example is a batch of one."""
    if isinstance(batch, Mapping) and "inputs" in batch and batch.keys() <= {"inputs", "targets"}:
        batch = batch["inputs"], batch.get("targets")
    elif hasattr(batch, "shape") or (isinstance(batch, tuple) and len(batch) == 1):
        batch = batch[0] if isinstance(batch, tuple) else batch, None
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise InputError(f"A batch of {where} must be {_FORMS}; got a {type(batch).__name__}.")
    inputs, targets = (np.asanyarray(x) if hasattr(x, "shape") else x for x in batch)
    if np.isscalar(targets) or getattr(targets, "ndim", None) == 0:
        return [inputs], [targets]
    if not all(
        np.iterable(x) and hasattr(x, "__len__") for x in (inputs, targets) if x is not None
    ):
        raise InputError(f"The inputs and targets of {where} must be arrays or lists.")
    if targets is not None and len(targets) != len(inputs):
        raise InputError(f"{where} has {len(inputs)} inputs and {len(targets)} targets in a batch.")
    return inputs, targets


def examples(source: Any, where: str) -> Iterator[tuple[Any, Any]]:
    """One pass through a source: each example's input, and its target or None."""
    if callable(source) and not isinstance(source, Iterable):
        source = source()
    if not np.iterable(source) or isinstance(source, str):
        raise InputError(f"{where} must be arrays or an iterable of batches; got {source!r}.")
    for batch in [source] if is_arrays(source) else source:
        inputs, targets = pair(batch, where)
        yield from zip(inputs, [None] * len(inputs) if targets is None else targets, strict=True)

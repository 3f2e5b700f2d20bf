"""The forms in which `train(data=...)` takes examples: arrays, or an iterable of batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from srwm_smt.data import overlap
from srwm_smt.data.image_sets import SPLITS
from srwm_smt.errors import InputError

_FORMS = (
    "(inputs, targets), {'inputs': …, 'targets': …}, or inputs alone, as an array or as (inputs,)"
)


def by_split(data: Any) -> dict[str, Any]:
    """The source of "train" and any of "valid" and "test": a mapping, all three, or one source."""
    if isinstance(data, tuple | list) and len(data) == len(SPLITS):
        data = dict(zip(SPLITS, data, strict=True))
    is_two_sources = isinstance(data, tuple) and len(data) == 2 and isinstance(data[1], tuple)
    if not is_two_sources and (not isinstance(data, Mapping) or "inputs" in data):
        return {"train": data}
    if is_two_sources or "train" not in data or data.keys() - set(SPLITS):
        got = "two with no names" if is_two_sources else list(data)
        raise InputError(
            f"data must map 'train', and any of 'valid' and 'test', to sources; got {got}."
        )
    sources = {split: data[split] for split in SPLITS if data.get(split) is not None}
    for (first, a), (second, b) in itertools.combinations(sources.items(), 2):
        if a is b:
            raise overlap.same(f"data[{first!r}]", f"data[{second!r}]")
    return sources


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

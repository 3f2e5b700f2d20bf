"""Sequences that a program hands to `train`, as a task."""

import collections
import functools
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from srwm_smt import fields
from srwm_smt.data import arrays
from srwm_smt.data.image_sets import SPLITS
from srwm_smt.data.sequences import ALL, Sequences
from srwm_smt.data.sources import Generated, Part, Rows, Source, spread
from srwm_smt.errors import InputError, NoData
from srwm_smt.tasks import examples, given_sources, labels
from srwm_smt.tasks.examples import Example
from srwm_smt.tasks.kinds import Ids, Kind, Reals
from srwm_smt.tasks.task import Context, Counted, Numbers, Task, Units, last_value, unscored

NAME = "data"
_SAMPLE = 4096
"""The sequences from which real values are standardised."""


class Data(Units, Counted):
    """Ids or vectors, with classes or real values as targets."""

    length: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The longest sequence. 0 measures it."""
    targets_per: Annotated[Literal["", "step", "sequence", "next"], fields.MEASURED] = ""
    """A target at every step, one for a sequence, or each input's next. Empty takes `step` if
    targets are as long as their inputs."""
    vocabulary: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """Inputs are ids below it. 0 measures it, and stays 0 for real inputs."""
    classes: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The same for targets."""
    labels: Annotated[tuple[Any, ...], fields.MEASURED] = ()
    """Your label for each class. Empty measures them, and stays empty if they are 0, 1, 2…"""
    target_mean: Numbers = Field(default=[])
    """As `mean`, for real targets."""
    target_deviation: Numbers = Field(default=[])
    """As `deviation`, for real targets."""
    target_origin: Numbers = Field(default=[])
    """As `origin`, for real targets."""
    sequences: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The training sequences, from which budgets follow. 0 counts them, unless they have no end."""
    answer_length: PositiveInt = 1
    """The tokens with which `sample` answers a prompt, where there are targets."""

    def kinds(self) -> tuple[Kind, Kind]:
        """Of the inputs and of the targets."""
        reals = Reals(self.target_mean, self.target_deviation, self.target_origin)
        inputs = Ids(self.vocabulary) if self.vocabulary else self.reals()
        return inputs, Ids(self.classes, self.labels) if self.classes else reals

    def measured(self) -> dict[str, Any]:
        if not self.length:
            raise NoData("This config takes its sequences from Python: train(..., data=...).")
        return {}

    def build(self, context: Context) -> Task:
        def absent() -> Any:
            raise InputError("This run's sequences came from Python. Pass them to `load` as data=.")

        given, more = context.data, dict[str, Any]()
        if self.targets_per == "step":
            more["baselines"] = unscored
        elif self.targets_per == "next" and not self.vocabulary:
            more["baselines"] = last_value
        if given:
            more |= {"notes": tuple(given.notes), "is_ordered": given.is_ordered}
            more["class_order"] = () if self.targets_per == "next" else tuple(given.first_seen)
        source = Source(given.splits if given else absent)
        return Task(source, *self.kinds(), self.targets_per, self.answer_length, **more)


class Given:
    """The three splits. `measure` completes a config's `task` section, which batches then obey.

    Attributes:
        notes: what is left out or not scored, for the run to say.
        first_seen: the classes, in the order in which the data first shows them.
        is_ordered: whether training takes an iterator's sequences as they come.
    """

    def __init__(self, data: Any, as_given: bool = False) -> None:
        self.task: Mapping[str, Any] = {}
        self.first_seen: list[int] = []
        self._classes: dict[Any, int] = {}
        self._parts, self.notes = given_sources.split(data, as_given)
        train, self._as_given = self._parts["train"], as_given
        self.is_ordered = bool(train.later) or (as_given and not train.is_arrays)
        self._stream = given_sources.in_order(train)

    def _aligned(self, split: str, targets_per: str, index: Any = ALL) -> Iterator[Example]:
        found = self._parts[split].examples(index)
        return (examples.aligned(x, targets_per, f"data[{split!r}]") for x in found)

    def measure(self, task: Mapping[str, Any], began: Mapping[str, Any]) -> dict[str, Any]:
        """`task` with its unset fields measured, unless a run `began` so. The data must fit it."""
        has_begun = began.get("name") == NAME
        self.task = dict(task) if has_begun else self._measured(task)
        if task["labels"] and [*map(str, task["labels"])] == [*map(str, began.get("labels", ()))]:
            self.task = {**self.task, "labels": began["labels"]}  # A flag gives them as text.
        self._kinds = Data.model_construct(**self.task).kinds()
        self._classes = {label: i for i, label in enumerate(self.task["labels"])}
        seen, most = dict[int, None](), 0
        for split in SPLITS:
            where, inputs, total, unscored = f"data[{split!r}]", [], 0, 0
            every = max(len(self._parts[split].rows) // 256, 1)
            for i, found in enumerate(self._parts[split].examples()):
                x, y = self._fitted(found, where)
                inputs += [x] * (i % every == 0)
                asked = int(_asked(y).sum())
                total, unscored, most = total + len(y), unscored + len(y) - asked, max(most, asked)
                seen |= dict.fromkeys(y[y >= 0].tolist() if y.ndim == 1 else ())
            self._kinds[0].check_units(inputs, where)
            if unscored:
                kind = "negative" if self.task["classes"] else "NaN"
                self.notes += [f"{unscored} of {total} targets of {where} are {kind}: not scored."]
        self.first_seen = list(seen | dict.fromkeys(range(self.task["classes"])))
        if has_begun:
            return self.task
        train = self._parts["train"]
        sizes = {"most_targets": most, "sequences": 0 if train.later else len(train.rows)}
        return {**self.task, **{name: self.task[name] or x for name, x in sizes.items()}}

    def _measured(self, task: Mapping[str, Any]) -> dict[str, Any]:
        sample = spread(len(self._parts["train"].rows), _SAMPLE)
        per = task["targets_per"] or _targets_per([*self._parts["train"].examples(sample)])
        found: dict[str, Any] = {"targets_per": per, "length": 0, "vocabulary": 0}
        counts = collections.Counter[Any]()
        for x, y in (pair for split in SPLITS for pair in self._aligned(split, per)):
            ids = max(x.max(), y.max() if per == "next" else 0) + 1 if x.ndim == 1 else 0
            found |= {"length": max(found["length"], len(x))}
            found |= {"vocabulary": max(found["vocabulary"], int(ids))}
            counts.update(y.tolist() if y.ndim == 1 and per != "next" else ())
        sides = zip(
            ("", "target_"), zip(*self._aligned("train", per, sample), strict=True), strict=True
        )
        for prefix, side in sides:
            if side[0].ndim == 2:
                units = arrays.units(
                    np.concatenate([x for x in side if x.shape[1:] == side[0].shape[1:]])
                )
                if np.isnan(units["mean"]).any():
                    raise InputError("A target of data['train'] is NaN in every sequence.")
                found |= {prefix + k: x for k, x in units.items() if prefix + k in task}
        found["vocabulary"] *= "mean" not in found
        found["classes"] = found["vocabulary"] * (per == "next")
        is_set = {"origin": task["mean"], "target_origin": task["target_mean"]}
        task = {**task, **{k: x for k, x in found.items() if not is_set.get(k, task[k])}}
        if counts and "target_mean" not in found:
            is_whole = not any(part.later for part in self._parts.values())
            task |= labels.measured(counts, task, is_whole, "data")
        return task

    def digests(self) -> dict[str, str]:
        """Of each split that is arrays, or finite and held out, by its name in a message."""

        def content(example: Example) -> bytes:
            return b"".join(_bytes(x) for x in example if x is not None)

        found = {}
        for split, part in ((k, x) for k, x in self._parts.items() if x.is_fixed):
            total, contents = hashlib.sha256(), map(content, part.examples())
            for x in contents if part.is_arrays else sorted(contents):  # A loader may shuffle.
                total.update(x)
            found[f"data[{split!r}]"] = total.hexdigest()
        return found

    def _fitted(self, given: Example, where: str) -> Example:
        x, y = examples.aligned(given, self.task["targets_per"], where)
        y = labels.encoded(y, self._classes, where) if y.ndim == 1 else y
        inputs, targets = self._kinds
        return inputs.fitted(x, "input", where), targets.fitted(y, "target", where)

    def _batch(self, split: str, given: Iterable[Example]) -> Sequences:
        inputs, targets = zip(*(self._fitted(x, f"data[{split!r}]") for x in given), strict=True)
        x, real = examples.stacked(inputs, max(self.task["length"], *map(len, inputs)))
        counts = np.array([len(y) for y in targets])
        has_target = real & (real.cumsum(1) > (real.sum(1) - counts)[:, None])
        y = np.zeros(real.shape + targets[0].shape[1:], targets[0].dtype)
        y[real] = np.nan if y.ndim == 3 else -1
        y[has_target] = np.concatenate(targets)
        asked = real & _asked(y.reshape(-1, *y.shape[2:])).reshape(real.shape)
        return Sequences(x, y if y.ndim == 3 else y.clip(0), real, asked)

    def splits(self) -> dict[str, Part]:
        """As a `Source` reads them."""

        def read(split: str, index: np.ndarray) -> Sequences:
            return self._batch(split, self._parts[split].examples(index))

        def draw(rng: np.random.Generator, count: int) -> Sequences:
            """A whole batch, so that every host pads its own rows to one length."""
            if self.is_ordered:
                return self._batch("train", itertools.islice(self._stream, count))
            return read("train", rng.integers(len(self._parts["train"].rows), size=count))

        pick = functools.partial(spread, is_jittered=not self._as_given)
        parts = {
            k: Rows(functools.partial(read, k), len(x.rows), pick) for k, x in self._parts.items()
        }
        return {**parts, "train": Generated(draw)}


def _bytes(x: np.ndarray) -> bytes:
    content = ascii(x.tolist()).encode() if x.dtype.kind == "U" else x.astype(float).tobytes()
    return ascii(x.shape).encode() + content


def _asked(targets: np.ndarray) -> np.ndarray:
    return targets >= 0 if targets.ndim == 1 else np.isfinite(targets).any(-1)


def _targets_per(found: list[Example]) -> str:
    if found[0][1] is None:
        return "next"
    return "step" if all(np.shape(y)[:1] == x.shape[:1] for x, y in found) else "sequence"

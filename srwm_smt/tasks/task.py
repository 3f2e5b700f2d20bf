"""What a task is: fields that measure its data, and the `Task` that they build."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from PIL import Image
from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError
from scipy.special import softmax

from srwm_smt import fields
from srwm_smt.data.sequences import Sequences
from srwm_smt.data.sources import Source
from srwm_smt.errors import InputError
from srwm_smt.tasks import examples
from srwm_smt.tasks.kinds import Ids, Kind, Reals

REPORT_LENGTH, REPORT_FEATURES = 400, 4
_REPORT_EXAMPLES, _COUNTED = 6, 64


class Deployed(NamedTuple):
    """A trained model as a task uses it, on NumPy arrays.

    Attributes:
        predict: inputs [N, T, ...] → logits [N, T, V], or means and deviations [N, T, 2, F].
        generate: (prompts [N, T, ...], length, **options) → samples [N, length, ...]. The options
            are a `temperature`, a `top_k`, a `seed`, and tokens that are `forced`.
        widths: half of each real target's interval, in deviations.
    """

    predict: Callable[[np.ndarray], np.ndarray]
    generate: Any
    widths: Any


class Prediction(NamedTuple):
    """What `Run.predict` returns. Past the end of a shorter sequence, it holds NaN, or as a label
    −1; "" among text, and a lower number if your labels are negative.

    Attributes:
        value: the likeliest labels, or the means of real targets.
        low: for real targets, the lower end of each interval, in the shape of `value`.
        high: its upper end.
        probabilities: for classes, [..., classes], in the order of `task.labels` if it has any.
        times: for a table, the times of each series' forecast rows, by the series' name.
    """

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    times: dict[str, list[Any]] | None = None


@dataclasses.dataclass(frozen=True)
class Task:
    """What a model is trained on, and how a user reads that model. A subclass reads it otherwise.

    Attributes:
        source: the sequences.
        inputs: their kind.
        targets: the same.
        targets_per: "step", "sequence", or "next" where each target is the next input.
        answer_length: otherwise, the tokens with which the model answers a prompt.
        baselines: held-out sequences → metrics that need no model.
        whole_sequences: whether "accuracy" counts only sequences whose every target is right.
        kept: the text of each file that a run must keep, by name.
        notes: what a run says of its data before it trains.
        class_order: the classes as the data first shows them, if their names say nothing.
        is_ordered: whether batches must be drawn in turn.
    """

    source: Source
    inputs: Kind
    targets: Kind
    targets_per: str = "next"
    answer_length: int = 1
    baselines: Callable[[Sequences], dict[str, float]] = lambda sequences: {}
    whole_sequences: bool = False
    kept: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()
    class_order: tuple[int, ...] = ()
    is_ordered: bool = False

    @functools.cached_property
    def held_out(self) -> Callable[[str, int], Sequences]:
        """`source.held_out`, read once."""
        return functools.cache(self.source.held_out)

    def metrics(self, model: Deployed, split: str, count: int, loss: float) -> dict[str, float]:
        """The task's own, on the `count` sequences on which the model has this `loss`."""
        return self.baselines(self.held_out(split, count))

    def residuals(
        self, model: Deployed, split: str, count: int, *, to_calibrate: bool = False
    ) -> Iterator[np.ndarray]:
        """|target − mean| over the predicted deviation, in blocks [N, F], on `count` sequences."""
        inputs, targets, _, asked = self.held_out(split, count)
        outputs = model.predict(inputs)[asked]
        yield np.abs(targets[asked] - outputs[:, 0]) / outputs[:, 1]

    def predict(self, model: Deployed, inputs: Any) -> Prediction:
        """As `Run.predict`."""
        sequences = examples.inputs_of(inputs, self.inputs)
        x, real = examples.stacked(sequences, max(map(len, sequences)))
        outputs = model.predict(x).astype(np.float64)
        outputs[~real] = np.nan
        if self.targets_per == "sequence":
            outputs = outputs[np.arange(len(x)), real.sum(1) - 1]
        if isinstance(self.targets, Ids):
            classes = np.where(np.isnan(outputs[..., 0]), -1, outputs.argmax(-1))
            return Prediction(self.targets.restored(classes), probabilities=softmax(outputs, -1))
        mean, half = self.targets.restored(outputs[..., 0, :]), model.widths * outputs[..., 1, :]
        return Prediction(mean, mean - half, mean + half)

    def sample(self, model: Deployed, prompt: str, length: int) -> str:
        """`prompt` and its continuation; for a task that has none, an arrow and the answer."""
        joint = self.inputs.joint
        if self.targets_per != "next":
            if Reals in (type(self.inputs), type(self.targets)):
                raise InputError("This run's predictions are not further inputs. Call Run.predict.")
            joint, length = " → ", self.answer_length
        drawn = model.generate(self.inputs.parsed(prompt)[None], length)[0]
        return prompt + joint + self.targets.written(drawn)

    def draw(self, model: Deployed, image: Any, count: int) -> Image.Image:
        """As `Run.draw`."""
        raise InputError("Only a run on images can draw.")

    def for_report(self, model: Deployed) -> list[dict[str, Any]]:
        """The entries of samples.json."""
        shown = self.held_out("test", _REPORT_EXAMPLES)
        if self.targets_per == "next":
            return self._continuation(model, shown)
        answers, written = model.predict(shown.inputs), self.targets.written
        answers = answers.argmax(-1) if isinstance(self.targets, Ids) else answers[..., 0, :]
        return [
            {"prompt": self.inputs.written(x[real])}
            | {"output": written(answer[asked]), "target": written(y[asked])}
            for x, y, real, asked, answer in zip(*shown, answers, strict=True)
        ]

    def _continuation(self, model: Deployed, shown: Sequences) -> list[dict[str, Any]]:
        """Of the first half of the longest sequence."""
        row, kind = shown.input_mask.sum(1).argmax(), self.inputs
        truth = shown.inputs[row, shown.input_mask[row]][: 2 * REPORT_LENGTH]
        half = -(-len(truth) // 2)
        drawn = model.generate(truth[None, :half], len(truth) - half)[0]
        if isinstance(kind, Ids):
            return [{"prompt": kind.written(truth[:half]) + " ", "output": kind.written(drawn)}]
        curves = (kind.restored(x).T[:REPORT_FEATURES].tolist() for x in (truth, drawn))
        return [{"truth": whole, "continuation": rest} for whole, rest in zip(*curves, strict=True)]


def unscored(sequences: Sequences) -> dict[str, float]:
    """How many steps' targets are negative or NaN, and so left out."""
    return {"unscored": int((sequences.input_mask & ~sequences.target_mask).sum())}


def last_value(sequences: Sequences) -> dict[str, float]:
    """The error of taking each vector for the next."""
    errors = (sequences.targets - sequences.inputs)[sequences.target_mask]
    return {"last_value_squared_error": float(np.square(errors, dtype=np.float64).mean())}


class Context(NamedTuple):
    """What a task is built from beside its fields: a program's `data`, and a run's `kept` files."""

    data_dir: Path
    data: Any = None
    kept: Mapping[str, str] | None = None


class Fields(fields.Section, extra="allow"):
    """A config's `task` section."""

    name: str = ""
    """A bundled or registered task."""
    length: PositiveInt = 1024
    """The length of a held-out sequence. A generated task's context and rollouts follow it."""

    predicts_from_tables: ClassVar[bool] = False

    @abc.abstractmethod
    def build(self, context: Context) -> Task:
        """The task. It reads its data only when a batch is first needed."""

    def located(self, data_dir: Path) -> dict[str, str]:
        """Values for the fields that name a published file which must be measured."""
        return {}

    def in_files(self, data: Any) -> dict[str, str]:
        """Values for the fields that name files, if a program's `data` can be read as those."""
        return {}

    def measured(self) -> dict[str, Any]:
        """Values for the unset fields that follow from the data and size the model.

        A run's config stores them, so that its model opens without the data.
        """
        return {}

    def encodings(self) -> dict[str, str]:
        """The encoding of each text file, by path."""
        return {}


class Counted(Fields):
    """Of a task whose recipe follows from how many targets a sequence has."""

    most_targets: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The most scored targets in a sequence, from which sizes follow. 0 measures it."""


class Fresh(Counted):
    """Of a task that generates its sequences."""

    def counted(self, data_dir: Path) -> dict[str, int]:
        """`most_targets`, if it is unset, from a sample."""
        try:
            self.model_validate(dict(self))
        except ValidationError:  # Which the check of the whole config will explain.
            return {}
        if self.most_targets:
            return {}
        asked = self.build(Context(data_dir)).source.held_out("valid", _COUNTED).target_mask
        return {"most_targets": int(asked.sum(1).max())}


class Own(Fields):
    """Of a task on a user's data."""

    as_given: bool = False
    """Takes your data as it comes: training may see what is held out too, an iterator keeps its
    order, and a split that is not given is the last rows."""


class Files(Own):
    """Of a task on a user's files."""

    path: fields.Path = ""
    """Your training file. For text, also a folder or a pattern; empty means TinyStories."""
    test_path: fields.Path = ""
    """A test file. Without one, the test set is cut from the training file."""
    valid_path: fields.Path = ""
    """The same for validation."""

    def paths(self, field: str = "path") -> dict[str, Path]:
        """The files that are named, by split."""
        names = {"train": field, "test": f"test_{field}", "valid": f"valid_{field}"}
        return {split: Path(x) for split, name in names.items() if (x := getattr(self, name))}


Numbers = Annotated[Any, fields.MEASURED]


class Moments(Own):
    """Of a task on real inputs."""

    mean: Numbers = Field(default=[])
    """Of each feature, for standardising. Empty takes the training rows', and the run stores it."""
    deviation: Numbers = Field(default=[])
    """The same for the standard deviation."""


class Units(Moments):
    """Of a task on real inputs that a model takes in their own units."""

    origin: Numbers = Field(default=[])
    """Subtracted in float64 before the model sees a value. It is measured with `mean`, where a
    feature lies over 10,000 deviations from 0."""
    limits: Numbers = Field(default=[])
    """The least and the greatest training input. Inputs far beyond them are refused, as being in
    other units."""

    def reals(self) -> Reals:
        return Reals(self.mean, self.deviation, self.origin, self.limits)

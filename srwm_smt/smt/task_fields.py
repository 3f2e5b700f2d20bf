"""The `task` section of each bundled task."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from srwm_smt.data.languages import LANGUAGES
from srwm_smt.fields import MEASURED, Fraction, Path, Section

_Numbers = Annotated[Any, MEASURED]
_Names = Annotated[tuple[str, ...], MEASURED]
_WEEKDAY = " Mon| Tue| Wed| Thu| Fri| Sat| Sun"
_INTERVAL = rf"^$|^[\d.e+-]*[1-9][\d.e+-]* (seconds|days({_WEEKDAY})*|months|years|units|rows)$"


class Task(Section, extra="allow"):
    """Any task. A registered one may take further fields."""

    name: str = ""
    """A bundled or registered task."""
    length: PositiveInt = 1024
    """The length of a held-out sequence. A generated task's context and rollouts follow it."""


class _Symbols(Task):
    symbols: PositiveInt = 16
    """n, the number of symbols."""


class _Needle(_Symbols):
    label_noise: Fraction = 0.0
    """The probability of a random target, in held-out data too."""


class _Copy(_Symbols):
    reverse: bool = True
    """The targets are the string backwards."""


class _Stack(_Symbols):
    depth: PositiveInt = 10
    """The most symbols on the stack."""


class _KeysValues(_Symbols):
    pairs: PositiveInt = 4
    """Keys in a sequence, each with its value."""
    string_length: PositiveInt = 1
    """Symbols in a key, and in a value."""


class _Modular(_Symbols):
    examples: PositiveInt = 8
    """Pairs of u and (a·u + b) mod n in a sequence."""
    difficulty: float = Field(default=0.5, gt=0, le=1)
    """The fraction of n below which a and b lie."""


class _Recall(_Symbols):
    pairs: PositiveInt = 4
    """Keys in a sequence, each with its value. The vocabulary is twice `symbols`."""


class _Language(Task):
    length: PositiveInt = 50
    """The longest word in training and validation."""
    test_length: PositiveInt = 100
    """Test words are longer than `length`, and at most this long."""
    language: Literal[tuple(LANGUAGES)] = "parity"  # type: ignore[valid-type]
    """A formal language, or the word problem of the group S3."""


class _Own(Task):
    as_given: bool = False
    """Takes your data as it comes: training may see what is held out too, an iterator keeps its
    order, and a split that is not given is the last rows."""


class _Files(_Own):
    path: Path = ""
    """Your training file. For text, also a folder or a pattern; empty means TinyStories."""
    test_path: Path = ""
    """A test file. Without one, the test set is cut from the training file."""
    valid_path: Path = ""
    """The same for validation."""


class _Text(_Files):
    encoding: str = ""
    """A Python codec name such as `cp1251`, for all files. Empty detects each file's."""
    dataset: str = ""
    """`shakespeare`, for an empty `path`. Or a text set of tensorflow-datasets, as `tfds:NAME`;
    `path` is then its folder."""
    feature: str = ""
    """Which field or column holds the text, in such a set or in JSONL, Parquet or CSV."""
    tokenizer: str = "bytes"
    """`bytes`, `chars`, `bpe:N` (learned), a `tokenizer.json`, or a Hugging Face model's name."""
    prompt: str = "Once upon a time"
    """What the report's samples continue."""


class _Tokens(_Files):
    targets_path: Path = ""
    """Targets in the inputs' shape; a negative one is not scored. Empty predicts the next id."""
    test_targets_path: Path = ""
    """The same for `test_path`."""
    valid_targets_path: Path = ""
    """The same for `valid_path`."""
    vocabulary: Annotated[NonNegativeInt, MEASURED] = 0
    """0 takes the largest id in the files, plus 1."""
    separator: int = -1
    """The id that separates a stream's documents. −1 means none."""
    bin_type: str = "uint16"
    """The type of a `.bin` file's numbers."""


class _Units(_Own):
    mean: _Numbers = Field(default=[])
    """Of each feature, for standardising. Empty takes the training rows', and the run stores it."""
    deviation: _Numbers = Field(default=[])
    """The same for the standard deviation."""


class _Reals(_Units):
    origin: _Numbers = Field(default=[])
    """Subtracted in float64 before the model sees a value. It is measured with `mean`, where a
    feature lies over 10,000 deviations from 0."""
    limits: _Numbers = Field(default=[])
    """The least and the greatest training input. Inputs far beyond them are refused, as being in
    other units."""


class _Vectors(_Reals, _Files):
    pass


class _Series(_Units, _Files):
    path: Annotated[Path, MEASURED] = ""
    """Your table, as CSV, Parquet or JSONL."""
    dataset: Literal["", "etth1"] = ""
    """A published table in the data folder, for an empty `path`."""
    length: PositiveInt = 12
    """The steps in which the RNN reads a history. Each reads an equal patch of rows."""
    targets: _Names = ()
    """The columns to forecast, with commas between. Empty takes every measurement."""
    inputs: _Names = ()
    """The columns read beside a target's own past. Empty takes the other measurements."""
    horizon: PositiveInt = 24
    """The rows to forecast."""
    history: PositiveInt = 96
    """The rows that a forecast reads."""
    time: _Names = ()
    """The column of times, or several such as a year's, a month's and a day's. Empty finds them,
    and `none` takes the rows in order."""
    zone: Annotated[str, MEASURED] = ""
    """The times' zone, such as `Europe/Berlin`. Empty finds any, and `none` gives times in UTC."""
    series: Annotated[str, MEASURED] = ""
    """The column that names each row's series. Empty means one series."""
    interval: Annotated[str, MEASURED, Field(pattern=_INTERVAL)] = ""
    """The time between rows, such as `3600 seconds`, `1 days Mon Tue Wed Thu Fri` or `3 months`.
    Empty takes the grid that the rows fill best."""
    pooled: bool = False
    """Scales and scores all series by the whole table's moments, and not each by its own."""
    season: NonNegativeInt = 0
    """The rows that the seasonal baseline repeats. 0 takes the best on the training rows."""
    train_rows: NonNegativeInt = 0
    """The first steps of time, which train. 0 takes all but those held out."""
    valid_rows: NonNegativeInt = 0
    """The next steps, which validate. 0 takes a tenth."""
    test_rows: NonNegativeInt = 0
    """The next steps, which test. 0 takes a fifth."""
    encoding: str = ""
    """A Python codec name such as `cp1251`. Empty detects it."""
    decimal: Literal["", ".", ","] = ""
    """The decimal mark. Empty detects it."""
    date_format: str = ""
    """As for `strptime`, such as `%d/%m/%Y %H:%M`. Empty detects it."""


class _Data(_Reals):
    length: Annotated[NonNegativeInt, MEASURED] = 0
    """The longest sequence. 0 measures it."""
    targets_per: Annotated[Literal["", "step", "sequence", "next"], MEASURED] = ""
    """A target at every step, one for a sequence, or each input's next. Empty takes `step` if
    targets are as long as their inputs."""
    vocabulary: Annotated[NonNegativeInt, MEASURED] = 0
    """Inputs are ids below it. 0 measures it, and stays 0 for real inputs."""
    classes: Annotated[NonNegativeInt, MEASURED] = 0
    """The same for targets."""
    labels: Annotated[tuple[Any, ...], MEASURED] = ()
    """Your label for each class. Empty measures them, and stays empty if they are 0, 1, 2…"""
    target_mean: _Numbers = Field(default=[])
    """As `mean`, for real targets."""
    target_deviation: _Numbers = Field(default=[])
    """As `deviation`, for real targets."""
    target_origin: _Numbers = Field(default=[])
    """As `origin`, for real targets."""
    answer_length: PositiveInt = 1
    """The tokens with which `sample` answers a prompt, where there are targets."""


TASK_FIELDS: dict[str, Task] = {
    "needle": _Needle(),
    "copy": _Copy(),
    "stack": _Stack(),
    "keys_values": _KeysValues(),
    "modular": _Modular(),
    "parity": Task(),
    "mqar": _Recall(),
    "formal": _Language(),
    "mnist": Task(),
    "sketchy": Task(),
    "text": _Text(),
    "tokens": _Tokens(),
    "vectors": _Vectors(),
    "series": _Series(),
    "data": _Data(),
}

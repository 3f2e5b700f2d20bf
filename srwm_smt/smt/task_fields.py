"""The `task` section of each bundled task."""

from typing import Any

from pydantic import Field, NonNegativeInt, PositiveInt

from srwm_smt.fields import Fraction, Path, Section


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


class _Files(Task):
    path: Path = ""
    """Your training file. For text, empty means TinyStories."""
    test_path: Path = ""
    """A test file. Without one, the end of the training file is the test set."""


class _Text(_Files):
    encoding: str = ""
    """A Python codec name such as `cp1251`, for both files. Empty detects each file's."""
    dataset: str = ""
    """A text set of tensorflow-datasets, such as `tfds:tiny_shakespeare`. `path` is its folder."""
    feature: str = ""
    """Which of that set's text features to read, if it has several."""
    prompt: str = "Once upon a time"
    """What the report's samples continue."""


class _Tokens(_Files):
    targets_path: Path = ""
    """Targets in the inputs' shape; a negative one is not scored. Empty predicts the next id."""
    test_targets_path: Path = ""
    """The same for `test_path`."""
    vocabulary: NonNegativeInt = 0
    """0 takes the largest id in the files, plus 1."""
    separator: int = -1
    """The id that separates a stream's documents. −1 means none."""
    bin_type: str = "uint16"
    """The type of a `.bin` file's numbers."""


class _Vectors(_Files):
    mean: Any = Field(default=[])
    """Of each feature, for standardising. Empty takes the training rows', and the run stores it."""
    deviation: Any = Field(default=[])
    """The same for the standard deviation."""


TASK_FIELDS: dict[str, Task] = {
    "needle": _Needle(),
    "copy": _Copy(),
    "stack": _Stack(),
    "keys_values": _KeysValues(),
    "modular": _Modular(),
    "parity": Task(),
    "mnist": Task(),
    "sketchy": Task(),
    "text": _Text(),
    "tokens": _Tokens(),
    "vectors": _Vectors(),
}

"""Config fields, each declared once with its type, default, limits and help.

A schema maps the name of each section, "" for the top level, to a `Section` of its defaults.
"""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import pydantic
from ml_collections import ConfigDict
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pydantic.fields import FieldInfo

from srwm_smt.config import Config, profiled_steps
from srwm_smt.errors import InputError, unknown_name

FREE = "may change on resuming"
"""Marks a field that changes what a run computes by rounding at most."""
PATH = "is a path"
"""Marks a field that a run stores as an absolute path."""
MEASURED = "is measured"
"""Marks a field that follows from the data if it is unset. A resumed run keeps its value."""
RULE = "is refused for a core that does not use it"
"""Marks a field that changes a core's update rule, unlike the sizes that all cores share."""

_LIMITS = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "multipleOf": "a multiple of {}",
}

Path = Annotated[str, PATH]
Fraction = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, le=0.999)]
Steps = Annotated[int, Field(ge=0, le=2**31 - 1)]


class Section(pydantic.BaseModel):
    """A group of fields. With `extra="allow"`, a config file may add its own."""

    model_config = pydantic.ConfigDict(use_attribute_docstrings=True, allow_inf_nan=False)


Schema = Mapping[str, Section]


class Common(Section):
    """The top level of every config."""

    experiment: str
    """The method: `smt`, `fewshot` or `rl`."""
    phases: tuple[str, ...] = ()
    """The phases to run, in order; in a flag, with commas between. Empty runs the usual ones."""
    seed: int = Field(default=0, ge=0, le=2**32 - 1)
    """Fixes the initial weights, batches and random keys. Held-out data does not depend on it."""
    init_from: Path = ""
    """A run whose deployed weights this one starts from."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of matrix products. Weights, memories and losses stay float32."""
    shard_state: Annotated[bool, FREE] = False
    """Shards the weights and the optimiser's state among the devices."""
    log_every: Annotated[PositiveInt, FREE] = 10
    """Steps between lines of training metrics."""
    checkpoint_seconds: Annotated[NonNegativeFloat, FREE] = 300.0
    """A checkpoint follows the first step that ends this long after the last one."""
    time_budget_seconds: Annotated[NonNegativeFloat, FREE] = 0.0
    """Save, evaluate and stop after this much training in one launch. 0 means no limit."""
    profile_steps: Annotated[str, FREE] = ""
    """A step, or a range such as `10-15`, counted over all phases, to write a profiler trace of."""


class Core(Section, extra="allow"):
    """The sequence model. A registered core may take further fields."""

    name: str = "srwm"
    """A bundled or registered core."""
    layers: NonNegativeInt = 2
    """The depth. Only `feedforward` takes 0."""
    heads: PositiveInt = 2
    """Heads in a layer."""
    ff_width: NonNegativeInt = 0
    """The hidden width of each feedforward layer. 0 means four times the core's."""
    dropout: Dropout = 0.0
    """The dropout rate in training."""
    gates: Annotated[Literal[4, 1], RULE] = 4
    """The SRWM's write gates: one for each block, or one for all."""
    writes: Annotated[str, Field(pattern="^[yqkb]*$"), RULE] = "yqkb"
    """The blocks of the SRWM that may change."""
    radius: Annotated[NonNegativeFloat, RULE] = 16.0
    """Bounds how far an SRWM or an SR-DeltaNet moves from its initial weights. 0 gives the
    published layer, which has no bound."""
    unit_heads: Annotated[NonNegativeInt, RULE] = 0
    """How many heads of an SRWM or an SR-DeltaNet scale their keys and queries to unit length,
    which suits recall. The others take the published softmax, which suits a discrete state."""
    softmax_input: Annotated[bool, RULE] = False
    """Uses the paper's reinforcement-learning SRWM layer, which takes a softmax of its input."""
    short_convolution: Annotated[bool, RULE] = False
    """Gives an SRWM or a DeltaNet a causal convolution of width 4, as `gated_deltanet` has."""
    query_scale: NonNegativeFloat = 1.0
    """Scales an SRWM's initial Wq. Its authors' later papers take 0.01."""
    gate_mean: float = 0.0
    """The mean of an SRWM's initial Wb. Its authors' later papers take −1."""
    negative_eigenvalues: Annotated[bool, RULE] = False
    """Lets the β of `gated_deltanet` reach 2."""
    implementation: Annotated[str, FREE] = "auto"
    """Of the core's operator: `auto`, `scan`, `chunked`, or the name of a kernel."""


class PhaseFields(Section):
    """The budget and the optimiser of one phase."""

    steps: Steps = 0
    """Updates. 0 skips the phase. A resumed run may raise those of its current phase."""
    batch_size: PositiveInt = 32
    """Sequences, episodes or unrolls in an update, over all devices."""
    accumulate: PositiveInt = 1
    """Micro-batches whose gradients are averaged to make an update."""
    learning_rate: NonNegativeFloat = 3e-4
    """The schedule's peak."""
    schedule: Literal["constant", "cosine", "linear", "inverse_sqrt"] = "constant"
    """What follows the warm-up."""
    schedule_steps: Steps = 0
    """The schedule's length. 0 means `steps`. Later steps get a warm-up and decay of their own."""
    warmup_share: Fraction = 0.01
    """The fraction of the schedule that warms up."""
    weight_decay: NonNegativeFloat = 0.01
    """Decoupled, as in AdamW."""
    clip_norm: NonNegativeFloat = 1.0
    """The largest gradient norm of each top-level module, or of a whole agent. 0 does not clip."""
    eval_every: NonNegativeInt = 0
    """Steps between validations. Each phase also ends with one."""


class SupervisedPhase(PhaseFields):
    """A phase of any method but reinforcement learning."""

    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` orthogonalises the updates of hidden linear maps, and leaves the rest to Adam."""


def declared(schema: Schema) -> dict[str, FieldInfo]:
    """Every field's declaration, by dotted name."""
    return {
        f"{name}.{field}".lstrip("."): info
        for name, section in schema.items()
        for field, info in type(section).model_fields.items()
    }


def described(info: FieldInfo) -> str:
    """A field's help, with its choices or limits, and whether it may change on resuming."""
    form = pydantic.TypeAdapter(Annotated[info.annotation, info]).json_schema()  # type: ignore[arg-type]
    limits = [text.format(form[key]) for key, text in _LIMITS.items() if key in form]
    limits += [f"one of {', '.join(map(str, form['enum']))}"] if "enum" in form else []
    notes = ", ".join(limits + [FREE] * (FREE in info.metadata))
    return " ".join(str(info.description).split()) + (f" ({notes})" if notes else "")


def marked(schema: Schema, mark: str) -> tuple[str, ...]:
    """The names of the fields that are `FREE`, a `PATH`, `MEASURED` or a `RULE`."""
    return tuple(name for name, info in declared(schema).items() if mark in info.metadata)


def defaults(schema: Schema) -> ConfigDict:
    """An unlocked config with every field at its default."""
    sections: dict[str, Any] = {name: Config(x.model_dump()) for name, x in schema.items() if name}
    return Config(schema[""].model_dump() | sections)


def check(schema: Schema, config: ConfigDict) -> None:
    """Raises on the first field whose value is outside its limits."""
    values = config.to_dict()
    for name, section in schema.items():
        try:
            section.model_validate(values[name] if name else values)
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
            field, value = f"{name}.{error['loc'][0]}".lstrip("."), error["input"]
            if error["type"] == "literal_error" and isinstance(value, str):
                raise unknown_name(field, value, re.findall("'(.*?)'", error["msg"])) from None
            rule = error["msg"].partition("should ")[2]
            raise InputError(f"{field} must {rule}, got {value!r}.") from None
    profiled_steps(config)

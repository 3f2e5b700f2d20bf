"""The fields of an SMT config. The defaults are the paper's for natural data."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from srwm_smt import fields
from srwm_smt.errors import InputError
from srwm_smt.fields import FREE, RULE, Fraction
from srwm_smt.smt.parallel import SweepMethod
from srwm_smt.smt.phases import MEMORY_CORE, PHASES
from srwm_smt.smt.teacher import Encoder
from srwm_smt.smt.updaters import UPDATERS
from srwm_smt.tasks import TASKS, Registered, fields_of


class _Top(fields.Common):
    method: Literal["smt", "bptt"] = "smt"
    """`smt` has a teacher, and runs SMT and then DMT. `bptt` has none."""
    then_bptt: bool = False
    """Follows DMT with BPTT. From `init_from`, only BPTT then runs."""
    teacher_from: fields.Path = ""
    """A run whose teacher replaces this one's."""


class _Model(fields.Section):
    width: PositiveInt = 256
    """D, of a memory token and of the Transformers."""
    memory_tokens: PositiveInt = 16
    """K."""
    context: PositiveInt = 256
    """Tc, the inputs that the teacher reads. For the `recurrent` encoder and the `gated` updater,
    the longest span with which a unit starts."""
    heads: PositiveInt = 8
    """Attention heads in each Transformer."""
    head_size: PositiveInt = Field(default=64, multiple_of=4)
    """Features in a head. Rotary embeddings rotate half of them, in pairs."""
    ff_width: NonNegativeInt = 0
    """The hidden width of each feedforward layer, and of the `gated` updater. 0 means 4D."""
    encoder: Encoder = "windowed"
    """The paper's Transformer, one that gives all memories of a sequence in one pass, or
    gated averages, whose time is linear in the length."""
    short_convolution: bool = False
    """Gives the teacher's encoder a causal convolution, and starts a memory at the newest input."""
    encoder_layers: PositiveInt = 8
    """The teacher's encoder's depth."""
    decoder_layers: PositiveInt = 4
    """The depth of the teacher's decoder, and of the RNN's readout."""
    updater: Annotated[str, RULE] = "transformer"
    """The cell of the `memory` core: `gated`, `transformer`, `mlp`, `gru` or a registered one."""
    updater_layers: PositiveInt = 8
    """The updater's depth."""
    bottleneck: NonNegativeInt = 0
    """Maps a memory to this many numbers. 0 does not."""
    standardize_ids: bool = False
    """Starts each id's embedding at a size of 1 / √frequency, so that a rare mark stands out."""
    remat: Annotated[NonNegativeInt, FREE] = 0
    """A backward pass through time keeps this many steps' activations. 0 keeps all."""
    fused_attention: Annotated[bool, FREE] = True
    """Allows cuDNN's attention on a GPU."""


class _Core(fields.Core):
    width: NonNegativeInt = 0
    """Of any core but `memory`. 0 means `model.width`."""
    window: NonNegativeInt = 0
    """The inputs that the `transformer` core sees. 0 means `bptt.rollout`."""


class _Windows(fields.SupervisedPhase):
    start_share: Fraction = 1.0
    """The fraction of training windows that begin at the start of a sequence."""
    enough: NonNegativeFloat = 0.0
    """The phase ends once its own validation error, or the RNN's, is below this fraction of the
    trivial baseline's. 0 runs all of its steps."""


class OwnPhase(_Windows, extra="allow"):
    """A registered phase, which may take further fields."""


class _Scored(_Windows):
    scored: NonNegativeInt = 0
    """Reads out only this many steps of a window, drawn from those with a target. 0 reads all."""


class _Teaching(_Scored):
    far_splits: NonNegativeInt = 0
    """Only this many prefixes, drawn at each step, predict past their own target. 0 means all."""
    future: PositiveInt = 1
    """Tf, the targets that the decoder predicts from a memory. Cover the task's longest delay."""
    splits: NonNegativeInt = 0
    """Consecutive prefix lengths trained in each window. 0 takes all of `task.length`."""
    target_share: Fraction = 0.125
    """Of the windows that begin inside a sequence, the fraction whose first cut is at a target."""


class _Pretrain(_Teaching):
    with_updater: bool = True
    """Trains the updater beside the teacher, as `smt` does."""


class _SMT(_Teaching):
    dynamics_weight: NonNegativeFloat = 0.1
    """λ_dyn, in `pretrain` too."""
    uniformity_weight: NonNegativeFloat = 0.001
    """λ_unif, in `pretrain` too."""
    step_weight: NonNegativeFloat = 0.0
    """λ_step, the weight of the decoder's loss on the updater's one-step memories."""
    memory_noise: NonNegativeFloat = 0.0
    """The deviation of Gaussian noise on the memories that the updater reads."""
    detach: bool = False
    """Keeps the dynamics loss from reaching the encoder."""
    retrain: bool = False
    """With `init_from` or `teacher_from`, runs SMT as well as DMT."""


class _Rollouts(_Scored):
    truncate: NonNegativeInt = 0
    """Cuts the gradient through time every n steps. 0 never cuts."""
    sweeps: NonNegativeInt = 0
    """Cuts a rollout of the `memory` core into blocks. With 1, each is a short rollout from a
    guess, in DMT the teacher's memory; more are fixed-point iterations that correct those.
    0 rolls out whole."""
    block: PositiveInt = 16
    """The sequential steps in a block."""
    sweep_method: SweepMethod = "jacobi"
    """How an iteration corrects the start of each block. `newton` is DEER."""


class _DMT(_Rollouts):
    rollout: int = Field(default=256, ge=2)
    """Td, the memories in a rollout, with the first."""
    label_every: PositiveInt = 16
    """k, the steps between the teacher's labels. Any core but `memory` gets one at every step."""
    dynamics_weight: NonNegativeFloat = 10.0
    """λ, the weight of the memories' error beside the readout's loss."""


class _BPTT(_Rollouts):
    rollout: PositiveInt = 256
    """Inputs in a training sequence."""


class _Evaluation(fields.Section):
    batch_size: Annotated[PositiveInt, FREE] = 32
    """Sequences evaluated at once."""
    valid_sequences: NonNegativeInt = 256
    """At most this many, spread evenly over the split. 0 means all, or 4,096 generated ones."""
    test_sequences: NonNegativeInt = 0
    """The same for the test split."""
    across_phases: bool = True
    """Deploys the best weights of all phases, and not of the last alone."""
    calibrate: Annotated[bool, FREE] = True
    """Fits the width of intervals on validation data. Otherwise they are the model's Gaussian."""


_SCHEMA = {
    "": _Top(experiment="smt"),
    "task": Registered(),
    "model": _Model(),
    "core": _Core(name=MEMORY_CORE),
    "pretrain": _Pretrain(batch_size=128),
    "smt": _SMT(steps=150_000, batch_size=128, future=64, splits=1, start_share=0.05),
    "dmt": _DMT(steps=1_500, learning_rate=3e-5, schedule="cosine", truncate=1, start_share=0.25),
    "bptt": _BPTT(steps=150_000, batch_size=128),
    "eval": _Evaluation(),
}


def schema(config: Mapping[str, Any]) -> fields.Schema:
    """With the fields of this config's task, and a section for each phase of its own."""
    own = (set(config) & {*config.get("phases", ()), *PHASES.factories}) - _SCHEMA.keys()
    task = type(fields_of({"name": config.get("task", {}).get("name")}))()
    return _SCHEMA | {"task": task} | dict.fromkeys(own, OwnPhase())


def defaults(task: str = "") -> ConfigDict:
    """Every field of an SMT config, with those of `task` if it is a bundled one."""
    config = fields.defaults(schema({"task": {"name": task}}))
    config.task.name = task
    return config


def phase_names(config: ConfigDict) -> list[str]:
    """The usual phases. Another run's teacher is trained only if asked."""
    last = ["bptt"] * config.then_bptt
    if config.method == "bptt":
        return ["bptt"]
    if config.smt.retrain or not (config.init_from or config.teacher_from):
        return ["pretrain"] * bool(config.pretrain.steps) + ["smt", "dmt", *last]
    # DMT would pull weights that BPTT has trained back to their teacher.
    return last if last and not config.teacher_from else ["dmt", *last]


def taken_fields(config: ConfigDict) -> set[str]:
    """The fields, beyond the declared ones, that a registered task or phase reads."""
    taken = set()
    if isinstance(fields_of(config.task), Registered):
        task = config.task.name
        taken = {f"task.{x}" for x in (*TASKS.parameters(task), *TASKS.taken(task, config.task))}
    for name in schema(config).keys() - _SCHEMA.keys():
        reads_all = "config" in PHASES.parameters(name)
        taken |= {
            f"{name}.{x}" for x in (config[name] if reads_all else PHASES.taken(name, config[name]))
        }
    return taken


def is_known_task(name: str) -> bool:
    """Whether a task of this name is bundled or registered."""
    return name in TASKS.factories


def settle(config: ConfigDict) -> None:
    """Checks `config`, and fills in the fields that follow from the data."""
    sections = schema(config)
    if not config.task.length:  # It is not measured yet, nor are the sizes that follow it.
        sections = {name: sections[name] for name in ("", "task")}
    fields.check(sections, config)
    TASKS.check(config.task.name)
    UPDATERS.check(config.model.updater)
    needs_teacher = config.teacher_from or {"pretrain", "smt", "dmt"} & set(config.phases)
    if needs_teacher and config.method == "bptt":
        raise InputError(
            "BPTT has no teacher, so teacher_from must be empty, and phases need none."
        )
    for name in sorted({"dmt", "bptt"} & {*(config.phases or phase_names(config))}):
        if config[name].sweeps and config.core.name != MEMORY_CORE:
            raise InputError(f"{name}.sweeps needs the memory core, got {config.core.name!r}.")
    config.task.update(fields_of(config.task).measured())

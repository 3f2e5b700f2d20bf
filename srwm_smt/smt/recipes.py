"""The starting points of SMT configs, for the bundled ones and for your own.

`own_task`, `stored`, `text` and `images` have the library's recipe: a teacher, SMT, DMT and then
BPTT. The others have the paper's method, which ends with DMT, at its own size or at a CPU's.
"""

from typing import Any

from ml_collections import ConfigDict

from srwm_smt.config import Config, following, from_recipe
from srwm_smt.fields import Core
from srwm_smt.smt import settings, standard
from srwm_smt.tasks import given


def own_task(name: str, variant: str = "cpu", **task: Any) -> ConfigDict:
    """The library's recipe for a generated task, or for one that you registered.

    It is a teacher, SMT, DMT and then BPTT. Sizes and budgets follow from the task's length and
    from how many targets a sequence has.

    Args:
        name: the task's.
        variant: "smoke", "cpu" or "paper". The last is `synthetic`.
        **task: its fields, with `length`.

    Returns:
        An unlocked config.
    """
    config = synthetic(name, **task)
    if variant == "paper":
        return config
    known = standard.Data._fields if name == given.NAME else ("length", "most_targets")
    standard.apply(config, *map(config.task.get_oneway_ref, known))
    return _finished(config, variant, task)


def phase(**fields: Any) -> ConfigDict:
    """The section of a phase that you registered.

    Args:
        **fields: `steps`, any other of a phase's usual fields, and your own.

    Returns:
        A section with those, and with the other usual fields at their defaults.
    """
    return Config(settings.OwnPhase().model_dump() | fields)


def synthetic(name: str, **task: Any) -> ConfigDict:
    """The paper's settings for a generated task: every window spans a whole sequence.

    Args:
        name: the task's.
        **task: its fields, with `length`.

    Returns:
        An unlocked config.
    """
    config = _defaults(name, "paper", task)
    # References, so that overriding task.length moves these too.
    length = config.task.get_oneway_ref("length")
    config.model.context = length + 0
    config.smt.update(batch_size=32, future=length + 0, splits=0)
    config.dmt.update(rollout=length + 1, label_every=1)
    config.bptt.update(batch_size=32, rollout=length + 0)
    config.eval.update(batch_size=128, valid_sequences=256, test_sequences=4096)
    return config


def shrink(config: ConfigDict) -> None:
    """Shrinks the paper's networks and budgets to fit a CPU.

    Args:
        config: from `synthetic`. It is changed in place.
    """
    config.dtype, config.core.radius = "float32", Core().radius
    # With narrower heads, the teachers of some seeds never tell two or three symbols apart.
    config.model.update(width=32, memory_tokens=2, heads=2, head_size=64)
    config.model.update(encoder_layers=2, decoder_layers=1, updater_layers=2)
    for section in (config.smt, config.dmt, config.bptt):
        section.update(batch_size=64, schedule="cosine", weight_decay=0.1)
    # More sequences teach more than more prefix lengths in each.
    config.smt.update(steps=2000, learning_rate=5e-3, splits=1, warmup_share=0.05, eval_every=200)
    # A heavier dynamics loss merges symbols. With no uniformity loss, memories can collapse.
    config.smt.update(dynamics_weight=0.03, uniformity_weight=0.0003)
    config.dmt.update(
        steps=300, batch_size=32, learning_rate=4e-4, warmup_share=0.1, eval_every=100
    )
    steps = config.smt.get_oneway_ref("steps") + config.dmt.get_oneway_ref("steps") // 2
    config.bptt.update(steps=steps, learning_rate=3e-3, eval_every=200)  # As many sequences.


def for_cores(name: str, variant: str, **task: Any) -> ConfigDict:
    """Trains a small SRWM, or any other core, by BPTT on a generated task.

    Args:
        name: the task's.
        variant: "smoke", "cpu" or "paper".
        **task: its fields, with `length`.

    Returns:
        An unlocked config.
    """
    config = synthetic(name, **task)
    config.update(method="bptt", dtype="float32", log_every=100)
    config.model.width = 32
    config.core.update(name="srwm", layers=1, heads=2, ff_width=32)
    config.bptt.update(steps=30_000, learning_rate=2e-2, schedule="cosine", eval_every=2000)
    if variant != "paper":
        config.bptt.update(steps=1500, batch_size=16, eval_every=0)
        config.core.radius, config.eval.test_sequences = Core().radius, 1024
    return smoke(config) if variant == "smoke" else config


def mix_heads(config: ConfigDict) -> None:
    """Makes half of an SRWM's heads unit heads, whichever core and heads a user then sets.

    Args:
        config: any config. It is changed in place.
    """
    config.core.unit_heads = following(
        0, _half, *map(config.core.get_oneway_ref, ("name", "heads"))
    )


def _half(core: str, heads: int) -> int:
    return heads // 2 if core == "srwm" else 0


def natural(name: str, variant: str, **task: Any) -> ConfigDict:
    """The paper's settings for stored data, or for another variant, those that fit a CPU.

    Args:
        name: the task's.
        variant: "smoke", "cpu" or "paper".
        **task: its fields.

    Returns:
        An unlocked config.
    """
    config = _defaults(name, variant, task)
    config.eval.test_sequences = 2048
    config.bptt.start_share = 0.05  # Or it would see only the beginning of a long image or row.
    if variant == "paper":
        return config

    config.model.update(width=64, memory_tokens=4, context=16, heads=2, head_size=32)
    config.model.update(encoder_layers=2, decoder_layers=1, updater_layers=2)
    for section in (config.smt, config.dmt, config.bptt):
        section.update(batch_size=32, schedule="cosine")
    config.smt.update(steps=12_000, learning_rate=3e-3, splits=4, future=4, eval_every=1000)
    config.dmt.update(steps=1000, learning_rate=1e-3, rollout=32, label_every=1, eval_every=250)
    # As many inputs as SMT and DMT read together.
    config.bptt.update(steps=9700, learning_rate=3e-3, rollout=32, eval_every=1000)
    config.eval.valid_sequences = 64
    return config


def every_split(config: ConfigDict) -> None:
    """Gives a loss at every time step, from one pass of a convolved teacher. Muon trains all.

    Args:
        config: any SMT config. It is changed in place.
    """
    config.model.update(encoder="one_pass", short_convolution=True)
    for section in (config.pretrain, config.smt, config.dmt, config.bptt):
        section.update(optimizer="muon", learning_rate=1e-2, weight_decay=0.1, start_share=1.0)
        section.update(schedule="linear", warmup_share=0.03)
    config.smt.splits = 0
    config.dmt.update(label_every=1, truncate=4, sweeps=1)


def stored(name: str, variant: str, window: int, **task: Any) -> ConfigDict:
    """The library's recipe for stored data that has a target at every step.

    Args:
        name: the task's.
        variant: "smoke", "cpu" or "paper". The last is `natural`.
        window: the inputs in a training sequence.
        **task: its fields.

    Returns:
        An unlocked config.
    """
    if variant == "paper":
        return natural(name, variant, **task)
    config = _defaults(name, variant, task)
    standard.apply(config, window, 0, 0, standard.vocabulary(config.task))
    config.pretrain.splits = config.smt.splits = window + 1
    if window < config.task.length:  # Or it would see only the beginning of a long row or text.
        for phase in standard.PHASES:
            config[phase].start_share = 0.05
    # In tokens, so that evaluation takes the same time and memory at any length.
    length = config.task.get_oneway_ref("length")
    batch, valid, test = ((length + (tokens - 1)) // length for tokens in (2**14, 2**15, 2**19))
    config.eval.update(batch_size=batch, valid_sequences=valid, test_sequences=test)
    return _finished(config, variant, task)


def text(variant: str, **task: Any) -> ConfigDict:
    """`stored`, on windows of 64 tokens of text.

    Args:
        variant: "smoke", "cpu" or "paper".
        **task: fields of the task `text`.

    Returns:
        An unlocked config.
    """
    config = stored("text", variant, 64, **task)
    if variant == "paper":
        config.bptt.start_share = 1.0  # On text, half of those are inside a document.
    return config


def images(name: str, variant: str, side: int) -> ConfigDict:
    """`stored`, on whole images that are read in raster order.

    Args:
        name: the task's.
        variant: "smoke", "cpu" or "paper".
        side: an image has `side` × `side` tokens.

    Returns:
        An unlocked config.
    """
    config = stored(name, variant, side * side, length=side * side)
    if variant == "cpu":
        config.eval.update(batch_size=16, valid_sequences=32, test_sequences=256)
    return config


def smoke(config: ConfigDict) -> ConfigDict:
    """Shrinks a small `config` to seconds.

    Args:
        config: a `:cpu` variant. It is changed in place.

    Returns:
        That config.
    """
    config.model.update(head_size=32, encoder_layers=1, updater_layers=1)
    for section in (config.smt, config.dmt, config.bptt):
        section.update(steps=20, batch_size=16, eval_every=10)
    config.pretrain.steps = min(config.pretrain.steps, 4)
    count = 128 if config.task.length <= 64 else 4
    config.eval.update(batch_size=count, valid_sequences=count, test_sequences=count)
    return config


def _finished(config: ConfigDict, variant: str, task: dict[str, Any]) -> ConfigDict:
    """Marked as the library's recipe, which a run that began under an earlier one then ignores."""
    config = smoke(config) if variant == "smoke" else config
    return from_recipe(config, f"standard:{variant}", (f"task.{x}" for x in ("name", *task)))


def _defaults(name: str, variant: str, task: dict[str, Any]) -> ConfigDict:
    """Every field at its default, but that "paper" has bfloat16 and the unbounded SRWM."""
    config = settings.defaults(name)
    config.task.update(task)
    if variant == "paper":
        config.dtype, config.core.radius = "bfloat16", 0.0
    return config

"""The one recipe for a CPU: a teacher, SMT, DMT and then BPTT, sized by what is known of the data.

Each size is a reference that follows the task's fields, until a config or a user sets it.
"""

import functools
import math
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from srwm_smt.config import following
from srwm_smt.fields import Core
from srwm_smt.smt.phases import MEMORY_CORE

PHASES = ("pretrain", "smt", "dmt", "bptt")
_CLASSES_OF_A_CELL = 1000  # Whose logits cost as much as a step of the cell.
# Fewer steps than this seldom leave the plateau at chance, however little data there is.
_FEWEST_STEPS, _MOST_EPOCHS = 1000, 100


class Data(NamedTuple):
    """The task's fields of these names. 0 means a target at every step, no end, or few classes."""

    length: int
    most_targets: int = 0
    sequences: int = 0
    classes: int = 0


def sizes(data: Data) -> dict[str, float]:
    """The fields that follow from the data."""
    length = max(data.length, 1)
    targets = data.most_targets or length
    # A few targets need a small memory, and a teacher that finds what they depend on.
    is_sparse = 8 * targets <= length
    width, hidden, batch = (64, 128, 16) if is_sparse else (128, 192, 32)
    batch = batch if length <= 512 else batch // 2
    seen = (20e6 if is_sparse else 10e6) * max(1, length / 512) ** 0.5
    seen /= 1 + data.classes // _CLASSES_OF_A_CELL * targets / length
    steps = min(seen / (batch * length), 15_000)
    if data.sequences:
        steps = min(steps, _MOST_EPOCHS * data.sequences / batch)
    steps = max(steps, _FEWEST_STEPS)
    budgets = (1000, 400, 800) if is_sparse else (100, 100, 100)
    found: dict[str, float] = {"model.width": width, "model.ff_width": hidden}
    found |= {"model.context": length, "model.standardize_ids": is_sparse}
    for phase, count in zip(PHASES, (*budgets, 100 * round(steps / 100)), strict=True):
        found[f"{phase}.steps"] = count
        found[f"{phase}.batch_size"] = batch
        found[f"{phase}.scored"] = targets if 4 * targets <= 3 * length else 0
        found[f"{phase}.eval_every"] = 100 if phase != "bptt" else 100 * math.ceil(count / 4000)
    # An RNN that has corrected only a short block's drift forgets over a long sequence. What it has
    # forgotten no later step can restore, so the gradient must reach back to the leak.
    found |= {"dmt.block": max(32, length // 8), "dmt.truncate": max(8, length // 8)}
    # A gate that must stay shut for thousands of steps does not survive a high rate.
    caution = min(256 / length, 1.0) ** 0.5 if is_sparse else 1.0
    found |= {"dmt.learning_rate": 1e-2 * caution, "bptt.learning_rate": 6e-3 * caution}
    return found | {"dmt.rollout": length + 1, "bptt.rollout": length}


def apply(config: ConfigDict, *data: Any) -> None:
    """Gives `config` the recipe, in place. `data` is a `Data`, as values or references."""
    config.update(dtype="float32", then_bptt=True, log_every=50)
    config.core.radius = Core().radius
    config.model.update(memory_tokens=1, heads=1, head_size=32)
    config.model.update(encoder="recurrent", updater="gated")
    config.model.update(encoder_layers=1, decoder_layers=1, updater_layers=2)
    for section in (config[phase] for phase in PHASES):
        section.update(optimizer="muon", learning_rate=1e-2, weight_decay=0.1, start_share=1.0)
        section.update(schedule="linear", warmup_share=0.03, enough=0.01)
    config.pretrain.with_updater = False
    config.smt.update(future=1, splits=0, dynamics_weight=0.1, uniformity_weight=0.0)
    config.dmt.update(label_every=1, enough=1e-3)
    config.dmt.sweeps = following(0, _sweeps, config.core.get_oneway_ref("name"))
    config.bptt.enough = 1e-4
    config.eval.update(batch_size=64, valid_sequences=512)

    for name, like in sizes(Data(1)).items():
        size = following(like, functools.partial(_size, name), *data)
        config.update_from_flattened_dict({name: size})


def vocabulary(task: ConfigDict) -> FieldReference | int:
    """About how many classes stored data has. A tokenizer is not read until training starts."""
    if "tokenizer" in task:
        return following(0, _tokens, task.get_oneway_ref("tokenizer"))
    return task.get_oneway_ref("vocabulary") if "vocabulary" in task else 0


def _tokens(tokenizer: str) -> int:
    count = tokenizer.removeprefix("bpe:")
    return 256 if tokenizer in ("bytes", "chars") else int(count) if count.isdecimal() else 32_000


def _sweeps(core: str) -> int:
    """Only the `memory` core can start a block from the teacher's memory."""
    return int(core == MEMORY_CORE)


def _size(name: str, *data: int) -> float:
    return sizes(Data(*data))[name]

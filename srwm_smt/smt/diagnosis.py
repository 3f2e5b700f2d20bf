"""Says which stage between the teacher and the deployed RNN lost accuracy, and what to change."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

# Each stage's metrics differ from those before it in that one part. See `evaluation.batch_sums`.
_STAGES = {
    "teacher": "valid/teacher_decoder_",
    "one-step update": "valid/one_step_",
    "drift": "valid/rollout_",
    "readout": "valid/",
}
_NEGLIGIBLE = 0.01


def diagnose(results: Mapping[str, Any], config: ConfigDict) -> tuple[list[str], dict[str, Any]]:
    """Sentences on a run with a teacher: the metric at each stage, then advice, worst first.

    With them come the overrides that follow the first advice.
    """
    metric = "accuracy" if "valid/accuracy" in results else "squared_error"
    values = {stage: results[x + metric] for stage, x in _STAGES.items() if x + metric in results}
    errors = [1 - x if metric == "accuracy" else x for x in values.values()]
    # What a later stage wins back is not lost.
    lasting = [*itertools.accumulate(errors[::-1], min)][::-1]
    lost = dict(zip(values, np.diff(lasting, prepend=0), strict=True))
    least = _NEGLIGIBLE * (1 if metric == "accuracy" else errors[-1])
    worst = [x for x in sorted(lost, key=lambda stage: -lost[stage]) if lost[x] > least]
    advice = [
        f"The {stage} costs {lost[stage]:.3g}. {_advice(stage, config, 'one-step update' in lost)}"
        for stage in worst
    ]
    chain = ", ".join(f"{stage} {x:.3f}" for stage, x in values.items())
    sentences = [
        f"Validation {metric} after each stage: {chain}.",
        *(advice or ["No stage loses much."]),
    ]
    return sentences, _first_try(worst[0], config) if worst else {}


def _first_try(stage: str, config: ConfigDict) -> dict[str, Any]:
    """The overrides that follow a stage's advice."""
    longest, changes = min(config.task.length, config.model.context), dict[str, Any]()
    if stage == "readout":
        return {"dmt.learning_rate": float(f"{config.dmt.learning_rate / 3:.2g}")}
    if stage != "teacher" and config.smt.future < longest:
        changes = {"smt.future": min(4 * config.smt.future, longest)}
    elif stage == "drift":
        return {"dmt.steps": 2 * config.dmt.steps or config.smt.steps // 4}
    changes = changes or {"smt.steps": 2 * config.smt.steps or config.dmt.steps}
    return changes | ({"smt.retrain": True} if config.init_from or config.teacher_from else {})


def _advice(stage: str, config: ConfigDict, has_updater: bool) -> str:
    future, length, context = config.smt.future, config.task.length, config.model.context
    short_future = (
        f"A memory need only hold what the next {future} targets use, which may be too little "
        f"for the RNN to go on from: raise smt.future ({future}) to the task's longest delay. "
        "If that does not help, try"
    )
    first = short_future if future < min(length, context) else "Try"
    sizes = "model.width or model.context" if context < length else "or model.width"
    capacity = "smt.dynamics_weight" if has_updater else "core.width"
    return {
        "teacher": f"Unless no model could predict these targets, raise smt.steps, {sizes}.",
        "one-step update": f"{first} a larger {capacity}, smt.steps or model.updater_layers.",
        "drift": f"{first} a larger dmt.steps, dmt.truncate or {capacity}.",
        "readout": "The decoder reads the RNN's memories better: lower dmt.learning_rate.",
    }[stage]

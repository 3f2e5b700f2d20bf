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


def diagnose(results: Mapping[str, Any], config: ConfigDict) -> list[str]:
    """Sentences on a run with a teacher: the metric at each stage, then advice, worst first."""
    metric = "accuracy" if "valid/accuracy" in results else "squared_error"
    values = {stage: results[x + metric] for stage, x in _STAGES.items() if x + metric in results}
    errors = [1 - x if metric == "accuracy" else x for x in values.values()]
    # What a later stage wins back is not lost.
    lasting = [*itertools.accumulate(errors[::-1], min)][::-1]
    lost = dict(zip(values, np.diff(lasting, prepend=0), strict=True))
    least = _NEGLIGIBLE * (1 if metric == "accuracy" else errors[-1])
    advice = [
        f"The {stage} costs {lost[stage]:.3g}. {_advice(stage, config, 'one-step update' in lost)}"
        for stage in sorted(lost, key=lambda stage: -lost[stage])
        if lost[stage] > least
    ]
    chain = ", ".join(f"{stage} {x:.3f}" for stage, x in values.items())
    return [
        f"Validation {metric} after each stage: {chain}.",
        *(advice or ["No stage loses much."]),
    ]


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

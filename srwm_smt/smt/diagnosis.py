"""Sets a run beside the trivial baseline, and says where it lost accuracy and what to change."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from srwm_smt.run_folder import NO_BETTER
from srwm_smt.tasks import trivial

Metrics = Mapping[str, float]
Diagnosis = tuple[list[str], dict[str, Any]]

# Each stage's metrics differ from those before it in that one part. See `evaluation.batch_sums`.
_STAGES = {
    "teacher": "teacher_decoder_",
    "one-step update": "one_step_",
    "drift": "rollout_",
    "readout": "",
}
_NEGLIGIBLE = 0.01
_AT_CHANCE = 0.98
"""Of the trivial baseline's error."""
_COLLAPSED = 1e-3
"""Of the memories' variance, which is at most 1."""


def diagnose(
    results: Mapping[str, Any], validations: Mapping[str, Metrics], config: ConfigDict
) -> Diagnosis:
    """Sentences on a run, and the overrides that follow their first advice.

    `validations` has the last validation of each phase, in order.
    """
    test, valid = (_of_split(results, split) for split in ("test/", "valid/"))
    metric = "accuracy" if "accuracy" in valid else "squared_error"
    sentences = [_against_trivial(test, metric)]
    if len(validations) > 1:
        chain = ", ".join(f"{phase} {x[metric]:.4g}" for phase, x in validations.items())
        sentences.append(f"The RNN's validation {metric} after each phase: {chain}.")
    ended_in_bptt = [*validations][-1:] == ["bptt"]
    # BPTT moves the RNN away from the teacher's memories, so the stages are judged before it.
    taught = [x for x in validations.values() if "drift" in x] if ended_in_bptt else [valid]
    has_recovered = ended_in_bptt and trivial.share_left(valid) <= _AT_CHANCE
    changes: dict[str, Any] = {}
    if taught and "drift" in taught[-1]:
        values = {k: taught[-1][x + metric] for k, x in _STAGES.items() if x + metric in taught[-1]}
        chain = ", ".join(f"{stage} {x:.3f}" for stage, x in values.items())
        advice, changes = _of_teacher(taught[-1], config)
        if not advice and not has_recovered:
            advice, changes = _of_stages(values, metric, config)
        sentences += [f"Validation {metric} after each stage: {chain}.", *advice]
        is_borrowed = config.init_from or config.teacher_from
        if is_borrowed and any(name.startswith(("smt.", "pretrain.")) for name in changes):
            changes["smt.retrain"] = True
    if has_recovered or (ended_in_bptt and not changes):
        advice, changes = _of_bptt(results, valid, config)
        sentences += advice
    return sentences, changes


def _of_split(results: Mapping[str, Any], prefix: str) -> dict[str, float]:
    return {name.removeprefix(prefix): x for name, x in results.items() if name.startswith(prefix)}


def _against_trivial(test: Metrics, metric: str) -> str:
    guess = "the commonest class" if metric == "accuracy" else "the mean"
    figures = (
        f"Test {metric} is {test[metric]:.4g}, against {test[f'trivial_{metric}']:.4g} for "
        f"{guess}, or the last input where that does better."
    )
    is_beaten = trivial.share_left(test) < _AT_CHANCE
    return figures if is_beaten else f"{NO_BETTER} {figures}"


def _of_bptt(results: Mapping[str, Any], valid: Metrics, config: ConfigDict) -> Diagnosis:
    if trivial.share_left(valid) < _NEGLIGIBLE:
        return [], {}
    if results["step"] - results["deployed_step"] > config.bptt.steps / 3:
        return ["Validation was best long before the end, so more steps would not help."], {}
    more = "BPTT was still learning: unless the rest is noise, raise bptt.steps or model.width."
    return [more], {"bptt.steps": 2 * config.bptt.steps}


def _of_teacher(valid: Metrics, config: ConfigDict) -> Diagnosis:
    """Nothing, unless it has failed outright."""
    if (variance := valid["memory_variance"]) < _COLLAPSED:
        advice = (
            f"The teacher's memories have collapsed: their variance is {variance:.2g}. "
            "Lower smt.dynamics_weight, or raise smt.uniformity_weight."
        )
        weight = max(10 * config.smt.uniformity_weight, 0.01)
        return [advice], {"smt.uniformity_weight": float(f"{weight:.2g}")}
    if trivial.share_left(valid, "teacher_decoder_") > _AT_CHANCE:
        advice = "The teacher is at chance, so it had nothing to teach. Give it more steps."
        phase = "pretrain" if config.pretrain.steps else "smt"
        return [advice], {f"{phase}.steps": 4 * config[phase].steps or config.dmt.steps}
    return [], {}


def _of_stages(values: Metrics, metric: str, config: ConfigDict) -> Diagnosis:
    """Advice on each stage that loses much, worst first."""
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
    return advice or ["No stage loses much."], _first_try(worst[0], config) if worst else {}


def _has_short_future(config: ConfigDict) -> bool:
    """A recurrent encoder carries what it will need, whether or not the decoder asks for it yet."""
    longest = min(config.task.length, config.model.context)
    return config.model.encoder != "recurrent" and config.smt.future < longest


def _first_try(stage: str, config: ConfigDict) -> dict[str, Any]:
    """The overrides that follow a stage's advice."""
    if stage == "readout":
        return {"dmt.learning_rate": float(f"{config.dmt.learning_rate / 3:.2g}")}
    if stage != "teacher" and _has_short_future(config):
        return {"smt.future": min(4 * config.smt.future, config.task.length, config.model.context)}
    if stage == "drift":
        return {"dmt.steps": 2 * config.dmt.steps or config.smt.steps // 4}
    return {"smt.steps": 2 * config.smt.steps or config.dmt.steps}


def _advice(stage: str, config: ConfigDict, has_updater: bool) -> str:
    future, length, context = config.smt.future, config.task.length, config.model.context
    short_future = (
        f"A memory need only hold what the next {future} targets use, which may be too little "
        f"for the RNN to go on from: raise smt.future ({future}) to the task's longest delay. "
        "If that does not help, try"
    )
    first = short_future if _has_short_future(config) else "Try"
    sizes = "model.width or model.context" if context < length else "or model.width"
    capacity = "smt.dynamics_weight" if has_updater else "core.width"
    return {
        "teacher": f"Unless no model could predict these targets, raise smt.steps, {sizes}.",
        "one-step update": f"{first} a larger {capacity}, smt.steps or model.updater_layers.",
        "drift": f"{first} a larger dmt.steps, dmt.truncate or {capacity}.",
        "readout": "The decoder reads the RNN's memories better: lower dmt.learning_rate.",
    }[stage]

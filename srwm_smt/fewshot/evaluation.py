"""The metrics of both protocols, from a model's predictions on fixed episodes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import stdtrit  # Student's quantile. scipy.stats takes seconds to import.

from srwm_smt.data.episodes import Episodes
from srwm_smt.fewshot.model import Classifier

TRACKED_OCCURRENCES = (1, 2, 3, 5, 10)
PLACES = ("first", "second")
_SETTLED = 5


class Scores(NamedTuple):
    """Each [B, T]: the model's loss and label, and the nearest class mean's and example's label."""

    loss: Any
    label: Any
    nearest: Any
    neighbor: Any


Scorer = Callable[[Episodes], Scores]
"""Scores episodes whose inputs are item numbers."""


def scores(model: Classifier, batch: Episodes, segment: int) -> Scores:
    """Scores features [B, T, F]. Class means hold the earlier items of the same `segment` steps."""
    logits, _ = model(batch.inputs, batch.shown)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    steps = jnp.arange(batch.targets.shape[1])
    earlier = (steps[:, None] > steps) & (steps[:, None] // segment == steps // segment)
    members = jax.nn.one_hot(batch.targets, model.ways)
    # With S a class's sum so far, `along` is x·S, and x adds 2 x·S + x·x to `squares`, S·S.
    products = jnp.einsum("btf,bsf->bts", batch.inputs, batch.inputs)
    along = (products * earlier) @ members
    added = members * (2 * along + jnp.square(batch.inputs).sum(-1, keepdims=True))
    squares = earlier.astype(added.dtype) @ added
    cosines = jnp.where(squares > 0, along * jax.lax.rsqrt(squares), -jnp.inf)
    closeness = products * jax.lax.rsqrt(jnp.einsum("bss->bs", products).clip(1e-30))[:, None]
    neighbors = jnp.where(earlier, closeness, -jnp.inf).argmax(-1)
    labels = jnp.where(earlier.any(-1), jnp.take_along_axis(batch.targets, neighbors, 1), 0)
    return Scores(loss, logits.argmax(-1), cosines.argmax(-1), labels)


def interval(values: np.ndarray) -> float:
    """Half the width of Student's 95% interval for the mean of independent `values` [N]."""
    return float(stdtrit(len(values) - 1, 0.975) * np.std(values, ddof=1) / np.sqrt(len(values)))


def _seen_before(labels: np.ndarray) -> np.ndarray:
    """[B, T] → how often each label has come before each step, [B, T, ways]."""
    one_hot = labels[..., None] == np.arange(labels.max() + 1)
    return one_hot.cumsum(1, dtype=np.int32) - one_hot


def occurrences(labels: np.ndarray) -> np.ndarray:
    """[B, T] → how often each step's label has come so far, itself included."""
    return 1 + np.take_along_axis(_seen_before(labels), labels[..., None], -1)[..., 0]


def overall(found: Scores, episodes: Episodes) -> dict[str, Any]:
    """The mean metrics. The interval is over episodes, whose steps are not independent."""
    accuracy = np.mean(found.label == episodes.targets, axis=1, where=episodes.scored)
    return {
        "loss": float(np.mean(found.loss, where=episodes.scored, dtype=float)),
        "accuracy": float(accuracy.mean()),
        "accuracy_ci95": interval(accuracy),
        **{
            f"nearest_{name}_accuracy": float((x == episodes.targets)[episodes.scored].mean())
            for name, x in (("mean", found.nearest), ("neighbor", found.neighbor))
        },
    }


def by_task(found: Scores, episodes: Episodes, starts: np.ndarray, tasks: int) -> dict[str, float]:
    """The last step's accuracy, by which task showed its class. `starts` are each class's first."""
    classes = np.searchsorted(starts, episodes.inputs, "right")
    task = (classes == classes[:, -1:]).argmax(1) * tasks // (classes.shape[1] - 1)
    correct = found.label[:, -1] == episodes.targets[:, -1]
    return {f"task_{i + 1}_accuracy": float(correct[task == i].mean()) for i in np.unique(task)}


def delayed(
    score: Scorer, episodes: Episodes, names: Sequence[str], rng: np.random.Generator
) -> dict[str, Any]:
    """The metrics of untrimmed streams: overall, and for each data set in each place."""
    found, length = score(episodes), episodes.inputs.shape[1] // len(names)
    # The control keeps every label where it is, and shuffles the images of each segment.
    mixed = rng.permuted(episodes.inputs.reshape(-1, length), axis=1)
    control = score(episodes._replace(inputs=mixed.reshape(episodes.inputs.shape)))
    metrics = overall(found, episodes)
    for place in range(len(names)):
        steps = slice(place * length, (place + 1) * length)
        for source, name in enumerate(names):
            rows = episodes.sources[:, steps.start] == source
            answers = [x[rows, steps] for x in (found.label, control.label)]
            segment = _segment(episodes.targets[rows, steps], *answers)
            metrics |= {f"{name}_{PLACES[place]}/{key}": x for key, x in segment.items()}
    return metrics


def _segment(targets: np.ndarray, labels: np.ndarray, control: np.ndarray) -> dict[str, Any]:
    correct, nth = labels == targets, occurrences(targets)
    curve = [float(correct[nth == n].mean()) for n in range(1, nth.max() + 1)]
    metrics = {
        "accuracy": float(correct.mean()),
        "accuracy_ci95": interval(correct.mean(1)),
        "by_position": correct.mean(0).tolist(),
        "by_occurrence": curve,
        **{f"occurrence_{n}": curve[n - 1] for n in TRACKED_OCCURRENCES if n <= len(curve)},
    }
    if len(curve) >= _SETTLED:
        least_seen = _seen_before(targets).argmin(-1)
        for prefix, guesses in (("", labels), ("shuffled_", control), ("counting_", least_seen)):
            key, means = f"{prefix}from_5th", np.mean(guesses == targets, 1, where=nth >= _SETTLED)
            metrics |= {key: float(means.mean()), f"{key}_ci95": interval(means)}
    return metrics

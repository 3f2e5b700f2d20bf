"""One episode as the report shows it."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.episodes import Episodes
from srwm_smt.data.images import png_text
from srwm_smt.fewshot.model import Classifier


def inspect(model: Classifier, episode: Episodes) -> tuple[jax.Array, jax.Array | None]:
    """For features [1, T, F]: probabilities [T, ways], and any gates [layers, T, H, gates]."""
    logits, _, hidden = model.read(episode.inputs, episode.shown, None, None)
    pairs = zip(model.cores, hidden, strict=False)
    gates = [found.gates for core, h in pairs if (found := core.inspect(h))]
    return jax.nn.softmax(logits[0]), jnp.concatenate(gates)[:, 0] if gates else None


def _as_image(item: np.ndarray) -> np.ndarray:
    """Features [F] are drawn as a square of shades."""
    if item.ndim > 1:
        return item
    side = math.isqrt(len(item) - 1) + 1
    return np.pad(0.5 + np.tanh(item) / 2, (0, side**2 - len(item))).reshape(side, side)


def describe(
    episode: Episodes, pictures: np.ndarray, probabilities: jax.Array, gates: jax.Array | None
) -> dict[str, Any]:
    """As JSON: "steps", and "gates" [layers, gates, T], averaged over heads."""
    steps = [
        {
            "png": png_text(_as_image(pictures[t])),
            "label": int(episode.targets[0, t]),
            "answer": int(row.argmax()) if episode.scored[0, t] else None,
            "confidence": round(float(row.max()), 3),
        }
        for t, row in enumerate(np.asarray(probabilities))
    ]
    if gates is None:
        return {"steps": steps, "gates": []}
    means = np.asarray(gates, float).mean(2).swapaxes(1, 2)
    return {"steps": steps, "gates": means.round(4).tolist()}

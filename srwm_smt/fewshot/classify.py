"""Classifies a user's images from a few of their own examples."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data import episodes, feature_tables
from srwm_smt.data.images import light_on_dark, stacks
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.fewshot import backbone
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.fewshot.model import Classifier, label_count
from srwm_smt.training import mesh
from srwm_smt.training.parameters import Params

_LEAST_EPISODES = 16
_QUERIES_AT_ONCE = 32


class Classification(NamedTuple):
    """A label for each image, and `probabilities` [images, labels] in the examples' order."""

    labels: list[Any]
    probabilities: np.ndarray


def classify(
    experiment: FewShotExperiment,
    params: Params,
    examples: Mapping[Hashable, Sequence[Any]],
    images: Sequence[Any],
    like: str,
) -> Classification:
    """Averages the predictions of several episodes, each of the size that the model trained on."""
    config, names = experiment.config, experiment.names
    ways, shots = label_count(config), config.episode.shots
    if like and like not in names:
        raise unknown_name("data set", like, names)
    if not isinstance(examples, Mapping) or not 2 <= len(examples) <= ways:
        got = len(examples) if isinstance(examples, Mapping) else type(examples).__name__
        raise InputError(f"examples must map from 2 to {ways} labels to image lists; got {got}.")
    source = names.index(like) if like else 0

    given = [(x, f"examples[{label!r}]") for label, x in examples.items()] + [(images, "images")]
    if config.vision.name == "none":
        read = [feature_tables.vectors(x, title, config.vision.features) for x, title in given]
    else:
        read = stacks(given, config.images.size, config.images.channels)
        if experiment.sources[source].invert:
            read = [light_on_dark(x) if "omniglot" in names[source] else 255 - x for x in read]
    if config.vision.name == "dinov2":
        read = [backbone.features(config.vision.backbone, x) for x in read]
    *groups, queries = (experiment.features_of(params, x, source) for x in read)
    owners, items = _support([len(group) for group in groups], ways, shots)
    order, labels = episodes.shuffle(np.random.default_rng(0), items)
    support = np.concatenate(groups)[order]
    # A stream's labels come one step late, so its query brings the last one.
    shown = np.pad(labels, ((0, 0), (1, 0) if config.protocol == "delayed" else (0, 1)))

    one_hots = np.eye(len(groups))[owners]
    shared = experiment.model, mesh.on_one_device(params), support, shown, one_hots
    probabilities = mesh.in_batches(
        lambda rows: _answer(*shared, queries[rows]), len(queries), _QUERIES_AT_ONCE
    )
    return Classification([list(examples)[i] for i in probabilities.argmax(-1)], probabilities)


@functools.partial(jax.jit, static_argnums=0)
def _answer(
    build: Callable[[Params], Classifier],
    params: Params,
    support: jax.Array,
    shown: jax.Array,
    owners: jax.Array,
    queries: jax.Array,
) -> jax.Array:
    """Features [B, T, F], labels [B, T + 1], one-hots [B, ways, classes], [Q, F] → [Q, classes]."""

    def episode(parts: tuple[jax.Array, ...]) -> jax.Array:
        support, shown, owners = parts
        inputs, count = jnp.vstack([support, queries]), len(queries)
        labels = jnp.pad(shown, (0, count - 1), mode="edge")
        logits = build(params).answer(inputs[None], labels[None], count).logits
        return jax.nn.softmax(logits[0, -count:]) @ owners

    return jax.lax.map(episode, (support, shown, owners)).mean(0)


def _support(sizes: Sequence[int], ways: int, shots: int) -> tuple[np.ndarray, np.ndarray]:
    """The class that each label stands for [B, ways], and its examples [B, ways, shots].

    Classes take the labels in turn, spare ones too, and so do their examples. Every example
    is shown, and over all episodes no class has more labels than another.
    """
    classes, rng = len(sizes), np.random.default_rng(0)
    rounds = -(-max(_LEAST_EPISODES, -(-max(sizes) // shots)) // classes)
    owners = (np.arange(rounds * classes)[:, None] + np.arange(ways)) % classes
    items = np.zeros((*owners.shape, shots), int)
    for owner, start in enumerate(np.cumsum(sizes) - sizes):
        mine = owners == owner
        items[mine] = start + np.resize(rng.permutation(sizes[owner]), (mine.sum(), shots))
    return owners, items

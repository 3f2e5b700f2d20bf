"""Draws few-shot episodes as item numbers, so that images and cached features share them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from srwm_smt.data.image_sets import ImageSet
from srwm_smt.errors import InputError


class Episodes(NamedTuple):
    """Every field starts with [B, T].

    Attributes:
        inputs: item numbers; after `gather`, their images or features.
        sources: which data set each item is from.
        shown: the label that comes with each input.
        targets: each input's own label.
        scored: bool, whether the step counts in the loss.
        real: bool, False for the padding at the end.
    """

    inputs: Any
    sources: Any
    shown: Any
    targets: Any
    scored: Any
    real: Any


def gather(tables: Sequence[Any], episodes: Episodes) -> Episodes:
    """Looks the items up, in one `ImageSet` or array [items, ...] for each source."""
    if len(tables) == 1:
        return episodes._replace(inputs=tables[0][episodes.inputs])
    masks = [episodes.sources == source for source in range(len(tables))]
    parts = [table[episodes.inputs[mask]] for table, mask in zip(tables, masks, strict=True)]
    inputs = np.empty((*episodes.inputs.shape, *parts[0].shape[1:]), parts[0].dtype)
    for mask, part in zip(masks, parts, strict=True):
        inputs[mask] = part
    return episodes._replace(inputs=inputs)


def check_enough(images: ImageSet, ways: int, each: int) -> None:
    """Raises unless there are `ways` classes, and `each` images in every class."""
    if len(images.classes) * images.turns < ways:
        listed = f" ({', '.join(images.classes)})" if images.classes else ""
        raise InputError(
            f"{images.title} has {len(images.classes)} classes{listed}, too few for a {ways}-way "
            "episode. Each of the three splits needs classes of its own: add some, or lower "
            "episode.ways."
        )
    for name, rows in images.classes.items():
        if len(rows) < each:
            raise InputError(
                f"The class {name!r} in {images.title} has {len(rows)} images, and an episode "
                f"needs {each}. Add images, remove the class, or lower episode.shots."
            )


def distinct(rng: np.random.Generator, limits: np.ndarray, count: int) -> np.ndarray:
    """For each limit [...], `count` different numbers below it in random order: [..., count]."""
    chosen = np.zeros((*limits.shape, count), int)
    for i in range(count):  # Floyd's algorithm, whose cost does not grow with the limit.
        top = limits - count + i
        drawn = rng.integers(top + 1)
        chosen[..., i] = np.where((chosen[..., :i] == drawn[..., None]).any(-1), top, drawn)
    return rng.permuted(chosen, axis=-1)


def _items(
    rng: np.random.Generator,
    images: ImageSet,
    batch_size: int,
    ways: int,
    each: int,
    in_order: bool = False,
) -> np.ndarray:
    """[B, ways, each]: different items of different classes, or of the first classes."""
    if in_order:
        classes = np.tile(np.arange(ways), (batch_size, 1))
    else:
        classes = distinct(rng, np.full(batch_size, len(images.counts)), ways)
    return images.starts[classes][..., None] + distinct(rng, images.counts[classes], each)


def shuffle(rng: np.random.Generator, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[B, ways, shots] → the items in random order and their labels, both [B, ways · shots]."""
    batch_size, ways, shots = items.shape
    order = rng.permuted(np.tile(np.arange(ways * shots), (batch_size, 1)), axis=1)
    return np.take_along_axis(items.reshape(batch_size, -1), order, axis=1), order // shots


def synchronous(
    rng: np.random.Generator,
    batch_size: int,
    images: ImageSet,
    ways: int,
    shots: int,
    queries: int,
    *,
    tasks: int = 1,
    share_labels: bool = True,
    in_order: bool = False,
) -> Episodes:
    """ways · shots labelled items of each task in turn, then `queries` that are shown label 0.

    Each task has classes of its own, and unless they `share_labels`, labels too. Each query's class
    is uniform among all. Queries use every class once before they use one again.
    """
    classes = tasks * ways
    items = _items(rng, images, batch_size, classes, shots + -(-queries // classes), in_order)
    support, labels = (
        x.reshape(batch_size, -1) for x in shuffle(rng, items[..., :shots].reshape(-1, ways, shots))
    )
    rounds, turn = np.divmod(np.arange(queries), classes)
    asked = distinct(rng, np.full(batch_size, classes), classes)[:, turn]
    inputs = np.hstack([support, items[np.arange(batch_size)[:, None], asked, shots + rounds]])
    if share_labels:
        asked %= ways
    else:
        labels += np.arange(classes * shots) // (ways * shots) * ways
    return Episodes(
        inputs,
        sources=np.zeros_like(inputs),
        shown=np.hstack([labels, np.zeros_like(asked)]),
        targets=np.hstack([labels, asked]),
        scored=np.tile(np.arange(inputs.shape[1]) >= classes * shots, (batch_size, 1)),
        real=np.ones(inputs.shape, bool),
    )


def delayed(
    rng: np.random.Generator,
    sets: Sequence[ImageSet],
    ways: int,
    shots: int,
    order: np.ndarray,
    trim: np.ndarray,
) -> Episodes:
    """A segment of ways · shots items from each set, each item shown the label before it.

    `order` [B, sets] is the source of each segment, and `trim` [B, sets] the items it loses.
    """
    batch_size, length = len(order), ways * shots
    segments = [shuffle(rng, _items(rng, images, batch_size, ways, shots)) for images in sets]
    items, labels = np.array(segments)[order, :, np.arange(batch_size)[:, None]].transpose(
        2, 0, 1, 3
    )
    real = np.arange(length) < length - trim[..., None]
    # Trimmed items become padding at the end, so that every batch has one shape.
    kept_first = np.argsort(~real.reshape(batch_size, -1), axis=1, kind="stable")
    inputs, sources, targets, real = (
        np.take_along_axis(x.reshape(batch_size, -1), kept_first, axis=1)
        for x in (items, order.repeat(length, axis=1), labels, real)
    )
    shown = np.pad(targets[:, :-1], ((0, 0), (1, 0)))
    return Episodes(inputs, sources, shown, targets, real, real)


def pairs(rng: np.random.Generator, batch_size: int, sets: Sequence[ImageSet]) -> Episodes:
    """Two items of each of B classes, from the sets in turn. Targets name the class."""
    sources = np.arange(batch_size) % len(sets)
    inputs, targets = np.zeros((2, batch_size, 2), int)
    for source, images in enumerate(sets):
        rows = sources == source
        classes = np.resize(rng.permutation(len(images.counts)), rows.sum())
        inputs[rows] = images.starts[classes, None] + distinct(rng, images.counts[classes], 2)
        targets[rows] = classes[:, None] * len(sets) + source
    every = np.ones(inputs.shape, bool)
    return Episodes(inputs, sources[:, None].repeat(2, 1), targets, targets, every, every)

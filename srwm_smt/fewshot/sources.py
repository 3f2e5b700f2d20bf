"""From a config's data sections to the image sets of each split."""

import dataclasses
import hashlib
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from srwm_smt.data import (
    episodes,
    feature_tables,
    image_folders,
    image_sets,
    published,
    splits,
    tfds,
)
from srwm_smt.data.given_examples import GivenExamples
from srwm_smt.data.image_sets import SPLITS, ImageSet, Reader
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.fewshot import backbone
from srwm_smt.fewshot.settings import GIVEN, data_sections

# The mean and the deviation of each channel, in the paper's delayed streams. Omniglot's were
# measured on white backgrounds and are applied to black ones, as the authors did.
_OMNIGLOT_MOMENTS = ((0.922,) * 3, (0.084,) * 3)
_IMAGENET_MOMENTS = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def _is_folder(section: ConfigDict) -> bool:
    return bool(section.path) and not section.name.startswith(tfds.PREFIX)


def names(config: ConfigDict) -> list[str]:
    """Each data set's name in the metrics."""
    found = [
        "folder" if _is_folder(section) else tfds.short_name(section.name)
        for section in data_sections(config)
    ]
    return found if len(set(found)) == len(found) else [found[0], f"{found[1]}2"]


def scale(config: ConfigDict, images: jax.Array, sources: jax.Array) -> jax.Array:
    """uint8 images [..., S, S, C], from the data sets `sources` [...] → a vision net's input."""
    if config.vision.name in GIVEN:
        return images  # Which are features already.
    images = images.astype(jnp.float32) / 255
    if not config.images.standardize:
        return images
    moments = [_OMNIGLOT_MOMENTS if "omniglot" in x else _IMAGENET_MOMENTS for x in names(config)]
    table = jnp.array(moments, jnp.float32)
    table = table.mean(-1, keepdims=True) if images.shape[-1] == 1 else table
    mean, deviation = (table[:, i][sources][..., None, None, :] for i in range(2))
    return (images - mean) / deviation


def load(
    config: ConfigDict, data_dir: Path, given: GivenExamples | None = None
) -> dict[str, list[ImageSet]]:
    """The sets of "train", "valid" and "test", each large enough for the config's episodes."""
    sets: dict[str, list[ImageSet]] = {split: [] for split in SPLITS}
    for section in data_sections(config):
        for split, images in _splits(config, section, data_dir, given).items():
            sets[split].append(images)
    if config.test_data.name or config.test_data.path:
        sets["test"] = [_splits(config, config.test_data, data_dir, given, tests_only=True)["test"]]
    return sets


def is_users(config: ConfigDict) -> bool:
    """Whether the splits are any but a publisher's own."""
    own = [x.path or x.name not in published.IMAGE_SETS for x in data_sections(config)]
    return any([*own, config.test_data.name, config.test_data.path])


def _mark(item: np.ndarray) -> str:
    return hashlib.blake2b(item.tobytes(), digest_size=8).hexdigest()


def marks(sets: Sequence[ImageSet]) -> set[str]:
    """Digests by which `unseen` knows these classes again, whatever their names."""
    firsts = (x.pixels[rows[0]] for x in sets for rows in x.classes.values())
    return {_mark(x) for x in firsts if np.ptp(x)}


def unseen(images: ImageSet, seen: set[str], config: ConfigDict) -> ImageSet:
    """A held-out set, less the classes that hold an example with one of the `seen` marks."""
    classes = {
        name: rows
        for name, rows in images.classes.items()
        if seen.isdisjoint(_mark(images.pixels[i]) for i in rows)
    }
    if lost := len(images.classes) - len(classes):
        problem = f"{lost} classes of {images.title} have the same examples as an earlier split's"
        if len(classes) * images.turns < config.episode.ways * config.episode.tasks:
            raise InputError(f"{problem}. Too few others are left: hold out new classes.")
        warnings.warn(f"{problem}, and are left out.", stacklevel=1)
    return dataclasses.replace(images, classes=classes)


def _splits(
    config: ConfigDict,
    section: ConfigDict,
    data_dir: Path,
    given: GivenExamples | None,
    tests_only: bool = False,
) -> dict[str, ImageSet]:
    episode, title = config.episode, section.path if _is_folder(section) else section.name
    items, rows, own_split = _items(config, section, data_dir, given)
    if config.vision.name == "dinov2":
        items = backbone.cached_features(config.vision.backbone, items, section.invert)
    is_features, ways = items.ndim == 2, episode.ways * episode.tasks
    features = items.shape[1] if is_features else 0
    if (is_features or config.vision.name in GIVEN) and features != config.vision.features:
        raise InputError(
            f"{title} has {features or 'no'} features; the model has {config.vision.features}."
        )
    if is_features and section.rotations:
        section = ConfigDict(section.to_dict() | {"rotations": False})
    parts = (
        {"test": sorted(rows)} if tests_only else _split(own_split, [*rows], section, ways, title)
    )
    found = {}
    for split, members in parts.items():
        found[split] = ImageSet(
            f"the {split} split of {title}",
            items,
            {name: rows[name] for name in members},
            features or config.images.channels,
            turns=4 if section.rotations else 1,
            invert=section.invert and not is_features,
        )
        asked = -(-episode.queries // ways) if split == "train" else 1
        each = max(episode.shots, 2) if config.protocol == "delayed" else episode.shots + asked
        episodes.check_enough(found[split], ways, each)
    return found


def _items(
    config: ConfigDict, section: ConfigDict, data_dir: Path, given: GivenExamples | None
) -> tuple[np.ndarray, dict[str, range], splits.Split | None]:
    """A set's pixels or features, each class's rows, and its own split if it has one."""
    if section.name == GivenExamples.NAME:
        if not given:
            raise InputError("This run's examples came from Python. Pass them to `load` as data=.")
        return given.items, given.rows, given.split
    if feature_tables.is_features(Path(section.path)):
        return *feature_tables.read(section), None
    reader = _reader(section, data_dir)
    pixels, rows = image_sets.decode(reader, config.images.size, config.images.channels)
    return pixels, rows, reader.split(list(rows))


def _reader(section: ConfigDict, data_dir: Path) -> Reader:
    if _is_folder(section):
        return image_folders.reader(Path(section.path), section.class_depth)
    if section.name.startswith(tfds.PREFIX):
        return tfds.reader(
            section.name, Path(section.path) if section.path else tfds.home(data_dir)
        )
    if section.name not in published.IMAGE_SETS:
        raise unknown_name("data set", section.name, [*published.IMAGE_SETS, f"{tfds.PREFIX}NAME"])
    return published.reader(section.name, data_dir)


def _split(
    own: splits.Split | None, classes: list[str], section: ConfigDict, ways: int, title: str
) -> splits.Split:
    missing = [split for split in ("valid", "test") if not (own or {}).get(split)]
    counts = {split: section[f"{split}_classes"] for split in ("valid", "test")}
    if any(count and split not in missing for split, count in counts.items()):
        raise InputError(
            f"{title} has its own split, so valid_classes and test_classes must be 0; "
            f"got {section.valid_classes} and {section.test_classes}."
        )
    if own and not missing:
        return own
    least, classes = -(-ways // 4) if section.rotations else ways, own["train"] if own else classes
    valid, test = ((x or max(len(classes) // 5, least)) * (k in missing) for k, x in counts.items())
    if len(classes) < valid + test + least:
        raise InputError(
            f"{title} has {len(classes)} classes, and {ways}-way episodes need at least {least} "
            f"to train, {valid} more to validate and {test} more to test. Add classes, or lower "
            "episode.ways."
        )
    found = splits.by_hash(classes, valid, test)
    return {split: found[split] or (own or found)[split] for split in SPLITS}

"""From a config's data sections to the image sets of each split."""

from pathlib import Path

import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from srwm_smt.data import episodes, image_folders, image_sets, published, splits, tfds
from srwm_smt.data.image_sets import SPLITS, ImageSet, Reader
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.fewshot.settings import data_sections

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
    images = images.astype(jnp.float32) / 255
    if not config.images.standardize:
        return images
    moments = [_OMNIGLOT_MOMENTS if "omniglot" in x else _IMAGENET_MOMENTS for x in names(config)]
    table = jnp.array(moments, jnp.float32)
    table = table.mean(-1, keepdims=True) if images.shape[-1] == 1 else table
    mean, deviation = (table[:, i][sources][..., None, None, :] for i in range(2))
    return (images - mean) / deviation


def load(config: ConfigDict, data_dir: Path) -> dict[str, list[ImageSet]]:
    """The sets of "train", "valid" and "test", each large enough for the config's episodes."""
    ways, shots, queries = (config.episode[x] for x in ("ways", "shots", "queries"))
    sets: dict[str, list[ImageSet]] = {split: [] for split in SPLITS}
    for section in data_sections(config):
        reader = _reader(section, data_dir)
        title = section.path if _is_folder(section) else section.name
        size, channels = config.images.size, config.images.channels
        pixels, rows = image_sets.decode(reader, size, channels)
        for split, members in _split(reader, list(rows), section, ways, title).items():
            images = ImageSet(
                f"the {split} split of {title}",
                pixels,
                {name: rows[name] for name in members},
                channels,
                turns=4 if section.rotations else 1,
                invert=section.invert,
            )
            asked = -(-queries // ways) if split == "train" else 1
            each = shots + asked if config.protocol == "synchronous" else max(shots, 2)
            episodes.check_enough(images, ways, each)
            sets[split].append(images)
    return sets


def _reader(section: ConfigDict, data_dir: Path) -> Reader:
    if _is_folder(section):
        return image_folders.reader(Path(section.path))
    if section.name.startswith(tfds.PREFIX):
        return tfds.reader(
            section.name, Path(section.path) if section.path else tfds.home(data_dir)
        )
    if section.name not in published.IMAGE_SETS:
        raise unknown_name("data set", section.name, [*published.IMAGE_SETS, f"{tfds.PREFIX}NAME"])
    return published.reader(section.name, data_dir)


def _split(
    reader: Reader, classes: list[str], section: ConfigDict, ways: int, title: str
) -> splits.Split:
    own = reader.split(classes)
    if own and (section.valid_classes or section.test_classes):
        raise InputError(
            f"{title} has its own split, so valid_classes and test_classes must be 0; "
            f"got {section.valid_classes} and {section.test_classes}."
        )
    if own:
        return own
    least = -(-ways // 4) if section.rotations else ways
    valid, test = (
        count or max(len(classes) // 5, least)
        for count in (section.valid_classes, section.test_classes)
    )
    if len(classes) < valid + test + least:
        raise InputError(
            f"{title} has {len(classes)} classes, and {ways}-way episodes need at least {least} "
            f"to train, {valid} more to validate and {test} more to test. Add classes, or lower "
            "episode.ways."
        )
    return splits.by_hash(classes, valid, test)

"""Labelled image sets of tensorflow-datasets, read without TensorFlow."""

import collections
import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from srwm_smt.data import splits
from srwm_smt.data.archives import reading
from srwm_smt.data.image_sets import Listing, Picture, Reader
from srwm_smt.errors import InputError, summary

PREFIX = "tfds:"

_PUBLISHED_SPLITS = {"omniglot": splits.omniglot, "cifar100": splits.fc100}
_REPEATS = ("small1", "small2")  # Omniglot's, of images in its other splits.


def short_name(name: str) -> str:
    """A set's name without the prefix, config or version."""
    return re.split("[/:]", name.removeprefix(PREFIX))[0]


def home(data_dir: Path) -> Path:
    """`TFDS_DATA_DIR`, else tensorflow_datasets/ in the data folder."""
    return Path(os.environ.get("TFDS_DATA_DIR") or data_dir / "tensorflow_datasets").expanduser()


def prepare(name: str, folder: Path) -> None:
    """Has TFDS download and convert a set, unless `folder` holds it already."""
    import tensorflow_datasets as tfds  # Not at the top: it takes seconds.

    with contextlib.suppress(InputError):
        _builder(name, folder)
        return
    try:
        builder = tfds.builder(
            name.removeprefix(PREFIX), data_dir=folder, file_format="array_record"
        )
        settings = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(download_config=settings)
    except ImportError as error:
        raise InputError(
            f"TFDS needs another package to prepare {name} ({summary(error)}). For most sets that "
            "is `pip install tensorflow-cpu`, which training never imports."
        ) from None
    except Exception as error:  # Each builder fails in its own way.
        raise InputError(f"TFDS could not prepare {name}: {summary(error)}.") from error


def _builder(name: str, folder: Path) -> Any:
    from tensorflow_datasets.core import read_only_builder, registered

    try:
        # From files alone, so that nothing asks a server.
        return read_only_builder.builder_from_files(name.removeprefix(PREFIX), data_dir=folder)
    except registered.DatasetNotFoundError:
        raise InputError(
            f"{folder} does not hold {name}. `srwm-smt data {name}` prepares it, and data.path or "
            "TFDS_DATA_DIR names another TFDS folder."
        ) from None
    except ValueError as error:
        raise InputError(f"{name} in {folder} cannot be opened: {summary(error)}.") from None


def reader(name: str, folder: Path) -> Reader:
    """Pools the set's splits, for few-shot learning splits by class."""
    builder = _builder(name, folder)
    source, published = Path(builder.data_dir), _PUBLISHED_SPLITS.get(builder.name)

    def split(names: Sequence[str]) -> splits.Split | None:
        return published(names, str(source)) if published else None

    listing = functools.partial(_listing, builder)
    return Reader("tfds", [source], listing, split, grey=builder.name == "omniglot")


@contextlib.contextmanager
def _listing(builder: Any) -> Iterator[Listing]:
    import tensorflow_datasets as tfds

    where, features = builder.data_dir, builder.info.features
    image, label = _keys(builder.info, where)
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"{where} holds TFRecord files, which only TensorFlow reads. Prepare the set in "
            "another folder with `srwm-smt data`, which writes ArrayRecord."
        )
    # We decode the images ourselves: TFDS would give a one-bit PNG the values 0 and 1.
    sources = builder.as_data_source(decoders={image: tfds.decode.SkipDecoding()})

    def record(split: str, index: int) -> dict[str, Any]:
        with reading(f"The split {split} of {where}"):
            return sources[split][index]

    def content(split: str, index: int) -> bytes:
        return bytes(record(split, index)[image])

    classes = collections.defaultdict(list)
    for split in sorted(sources):
        if builder.name == "omniglot" and split in _REPEATS:
            continue
        for index in range(len(sources[split])):
            if (example := record(split, index))[label] >= 0:  # An unlabelled image has -1.
                name = _class_name(builder.name, features, example, label)
                read = functools.partial(content, split, index)
                classes[name].append(Picture(f"Record {index} of {split} in {where}", read))
    if not classes:
        raise InputError(f"{where} has no labelled images.")
    yield classes


def _keys(info: Any, where: str) -> tuple[str, str]:
    """The names of the image and of its label."""
    import tensorflow_datasets as tfds

    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    preferred = [*(info.supervised_keys or ()), "image", "label", *features]
    keys = [
        next((k for k in preferred if isinstance(k, str) and isinstance(features.get(k), kind)), "")
        for kind in (tfds.features.Image, tfds.features.ClassLabel)
    ]
    if not all(keys):
        raise InputError(f"{where} has no image with a class label, only: {', '.join(features)}.")
    return keys[0], keys[1]


def _class_name(dataset: str, features: Any, example: dict[str, Any], label: str) -> str:
    """As the publisher's files name it, where a published split depends on that."""

    def text(key: str) -> str:
        return features[key].int2str(int(example[key]))

    if dataset == "omniglot":
        return f"{text('alphabet')}/character{int(example['alphabet_char_id']) + 1:02}"
    if dataset == "cifar100":
        return f"{text('coarse_label')}/{text(label)}"
    # With its number, since two classes may share a name, as ImageNet's cranes do.
    return f"{int(example[label])} {text(label)}"

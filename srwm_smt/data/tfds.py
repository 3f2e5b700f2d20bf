"""Labelled images and texts of tensorflow-datasets, read without TensorFlow."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from srwm_smt.data import folders, splits, text_files
from srwm_smt.data.archives import reading
from srwm_smt.data.image_sets import Picture, Reader
from srwm_smt.errors import InputError, summary

PREFIX = "tfds:"

_OLDEST_RELEASE = (4, 9, 10)
_PUBLISHED_SPLITS = {"omniglot": splits.omniglot, "cifar100": splits.fc100}
_TEXT_SPLITS = {"train": "train", "valid": "valid", "validation": "valid", "test": "test"}
_REPEATS = ("small1", "small2")  # These Omniglot splits repeat images of its others.


def short_name(name: str) -> str:
    """A set's name without the prefix, config or version."""
    return re.split("[/:]", name.removeprefix(PREFIX))[0]


def home(data_dir: Path) -> Path:
    """`TFDS_DATA_DIR`, else tensorflow_datasets/ in the data folder."""
    return Path(os.environ.get("TFDS_DATA_DIR") or data_dir / "tensorflow_datasets").expanduser()


def _library() -> Any:
    """tensorflow_datasets, which is optional and takes seconds to import."""
    advice = 'Install the `tfds` extra. In a checkout of srwm_smt, run: pip install ".[tfds]"'
    try:
        import importlib_resources  # noqa: F401  Or TFDS would fail later, less clearly.
        import tensorflow_datasets
    except ImportError as error:
        raise InputError(f"A {PREFIX} data set cannot be read ({error}). {advice}") from None
    found = tensorflow_datasets.__version__
    if tuple(map(int, re.findall(r"\d+", found))) < _OLDEST_RELEASE:
        raise InputError(
            f"tensorflow-datasets {found} contacts cloud servers even when told not to. {advice}"
        )
    return tensorflow_datasets


def prepare(name: str, folder: Path) -> None:
    """Has TFDS download and convert a set, unless `folder` holds it already."""
    tfds = _library()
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
    _library()
    from tensorflow_datasets.core import read_only_builder, registered

    try:
        # From local files, so that no server is contacted.
        return read_only_builder.builder_from_files(name.removeprefix(PREFIX), data_dir=folder)
    except registered.DatasetNotFoundError:
        raise InputError(
            f"{folder} does not hold {name}. `srwm-smt data {name}` prepares it, and "
            "TFDS_DATA_DIR, or the config's path field, names another TFDS folder."
        ) from None
    except ValueError as error:
        raise InputError(f"{name} in {folder} cannot be opened: {summary(error)}.") from None


def _sources(builder: Any, **options: Any) -> dict[str, Any]:
    """Each split's examples, by index."""
    tfds = _library()
    if not builder.info.available_file_formats() & tfds.core.FileFormat.with_random_access():
        raise InputError(
            f"{builder.data_dir} holds TFRecord files, which only TensorFlow reads. Prepare the "
            "set in another folder with `srwm-smt data`, which writes ArrayRecord."
        )
    return builder.as_data_source(**options)


def _features(info: Any, kind: str) -> list[str]:
    """The names of the top-level features of a class of `tfds.features`."""
    tfds = _library()
    features = info.features.items() if hasattr(info.features, "items") else ()
    return [name for name, x in features if isinstance(x, getattr(tfds.features, kind))]


def feature_names(name: str, folder: Path, kind: str) -> list[str]:
    """The names of a set's features of one kind, such as "Image" or "Text"."""
    return _features(_builder(name, folder).info, kind)


def text_tokens(name: str, folder: Path, feature: str = "") -> dict[str, np.ndarray]:
    """The tokens of "train", and of any "valid" and "test". Each example is a document.

    With no `feature`, it reads the only text feature, or else the one called "text".
    """
    builder, texts = _builder(name, folder), feature_names(name, folder, "Text")
    feature = feature or (texts[0] if len(texts) == 1 else "text")
    if feature not in texts:
        raise InputError(
            f"{name} has no text feature {feature!r}. task.feature must be one of {texts}."
        )
    sources = _sources(builder)
    if "train" not in sources:
        raise InputError(f"{name} has no train split, only: {', '.join(sources)}.")

    def write(split: str, path: Path) -> None:
        with reading(where := f"The split {split} of {builder.data_dir}"):
            text_files.write_documents((x[feature].decode() for x in sources[split]), path)
        if not path.stat().st_size:
            raise InputError(f"{where} holds no text.")

    tokens: dict[str, np.ndarray] = {}
    for split in sorted(sources.keys() & _TEXT_SPLITS.keys()):
        recipe = f"text-2-{split}-{feature}"
        cached = folders.cached([Path(builder.data_dir)], recipe, functools.partial(write, split))
        tokens[_TEXT_SPLITS[split]] = np.memmap(cached, np.uint8, "r")
    return tokens


def reader(name: str, folder: Path) -> Reader:
    """Pools the set's splits, because few-shot learning splits by class."""
    builder = _builder(name, folder)
    source, published = Path(builder.data_dir), _PUBLISHED_SPLITS.get(builder.name)

    def split(names: Sequence[str]) -> splits.Split | None:
        return published(names, str(source)) if published else None

    listing = functools.partial(_listing, builder)
    return Reader("tfds", [source], listing, split, grey=builder.name == "omniglot")


def _listing(builder: Any, _: contextlib.ExitStack) -> Iterator[Picture]:
    tfds = _library()
    where, features = builder.data_dir, builder.info.features
    image, label = _keys(builder.info, where)
    # We decode the images ourselves: TFDS would give a one-bit PNG the values 0 and 1.
    sources = _sources(builder, decoders={image: tfds.decode.SkipDecoding()})

    def record(split: str, index: int) -> dict[str, Any]:
        with reading(f"The split {split} of {where}"):
            return sources[split][index]

    def content(split: str, index: int) -> bytes:
        return bytes(record(split, index)[image])

    is_labelled = False
    for split in sorted(sources):
        if builder.name == "omniglot" and split in _REPEATS:
            continue
        for index in range(len(sources[split])):
            if (example := record(split, index))[label] >= 0:  # An unlabelled image has -1.
                name = _class_name(builder.name, features, example, label)
                read = functools.partial(content, split, index)
                yield Picture(name, f"Record {index} of {split} in {where}", read)
                is_labelled = True
    if not is_labelled:
        raise InputError(f"{where} has no labelled images.")


def _keys(info: Any, where: str) -> tuple[str, str]:
    """The names of the image and of its label."""
    preferred = [*(info.supervised_keys or ()), "image", "label"]
    images, labels = (_features(info, kind) for kind in ("Image", "ClassLabel"))
    if not (images and labels):
        raise InputError(f"{where} has no image with a class label, for few-shot learning.")
    image, label = (next(k for k in preferred + names if k in names) for names in (images, labels))
    return image, label


def _class_name(dataset: str, features: Any, example: dict[str, Any], label: str) -> str:
    """The publisher's name for the class, if a published split depends on it."""

    def text(key: str) -> str:
        return features[key].int2str(int(example[key]))

    if dataset == "omniglot":
        return f"{text('alphabet')}/character{int(example['alphabet_char_id']) + 1:02}"
    if dataset == "cifar100":
        return f"{text('coarse_label')}/{text(label)}"
    # With its number, since two classes may share a name, as ImageNet's cranes do.
    return f"{int(example[label])} {text(label)}"

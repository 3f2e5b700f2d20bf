"""The fields of a few-shot config. The defaults are the paper's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from srwm_smt import fields
from srwm_smt.config import check_range
from srwm_smt.data import backbones, feature_tables
from srwm_smt.data.class_sources import ClassSource
from srwm_smt.errors import InputError, NoData
from srwm_smt.nn.vision import LEAST_IMAGE_SIZE

_STEPS, _WARMUP = 600_000, 5_000
GIVEN = ("dinov2", "none")
"""The values of `vision.name` whose features are not learned."""


class _Top(fields.Common):
    protocol: Literal["synchronous", "delayed"] = "synchronous"
    """Whether a label comes with its image, or one step later."""


class _TestData(ClassSource):
    name: str = ""
    """With this or a path, all classes of another data set replace the test split."""
    in_order: bool = False
    """Every test episode takes the first classes, sorted by name, as Split-MNIST does."""


class _Images(fields.Section):
    size: int = Field(default=84, ge=LEAST_IMAGE_SIZE)
    """The side of an image, in pixels."""
    channels: Literal[1, 3] = 3
    """Grey or colour."""
    standardize: bool = False
    """Uses the paper's mean and deviation: Omniglot's for it, and ImageNet's for any other set.
    As in the authors' code, Omniglot's background then lies near −11."""


class _Episode(fields.Section):
    ways: int = Field(default=5, ge=2)
    """N, the classes in an episode."""
    shots: PositiveInt = 5
    """K, the examples of each class."""
    tasks: PositiveInt = 1
    """Sets of N classes that a synchronous episode shows in turn. Queries then come from all."""
    incremental: Literal["domain", "class"] = "domain"
    """Whether those tasks use the same N labels, or each class has its own."""
    queries: PositiveInt = 1
    """The queries in a synchronous training episode."""
    trim: NonNegativeInt = 0
    """The most items that a segment of a training stream loses."""
    trim_together: bool = True
    """A micro-batch shares one order of data sets and one trim."""


class _Vision(fields.Section):
    name: Literal["conv4", "res12", "dinov2", "none"] = "conv4"
    """The vision net. In training, its BatchNorm pools the images of all devices. `dinov2` is
    pretrained and frozen, and `none` is for data that is features already."""
    backbone: str = "facebook/dinov2-small"
    """The weights of `dinov2`: a Hugging Face model's name, or a folder with its files."""
    features: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """How many features `dinov2` or the data gives. 0 measures it."""
    channels: PositiveInt = 32
    """Conv-4's channels."""
    dropout: fields.Dropout = 0.0
    """The dropout rate in training."""
    frozen: bool = False
    """Episodes train the core alone, on features that are computed once and held on the host."""
    init_from: fields.Path = ""
    """A run whose vision net this one takes, in place of `pretrain`."""


class _Model(fields.Section):
    width: PositiveInt = 256
    """The core's width."""
    label_scale: NonNegativeFloat = 1.0
    """The height of a one-hot label."""
    unit_features: bool = False
    """Centres and scales each image's features."""


class _Pretrain(fields.SupervisedPhase):
    temperature: float = Field(default=0.1, ge=1e-3)
    """The contrastive loss's temperature. Its batch is `batch_size` classes of two images each."""
    warp: fields.Fraction = 0.15
    """The strength of the affine warps."""
    offset_weight: NonNegativeFloat = 0.0
    """The weight of the loss on each data set's mean features."""


class _Curriculum(fields.SupervisedPhase):
    shots: PositiveInt = 5
    """K in this phase, whose streams are not trimmed."""


class _Train(fields.SupervisedPhase):
    recall_weight: NonNegativeFloat = 0.0
    """The recall loss's weight, in `curriculum` too. The first layer is then a separate core."""
    feature_noise: NonNegativeFloat = 0.0
    """The deviation of Gaussian noise on training features, in `curriculum` too. It keeps the
    core from memorising a small data set."""
    feature_flips: bool = False
    """Flips the signs of a random half of the features in each training episode. Distances stay
    as they were, so the core must compare examples, and cannot learn classes by heart."""


class _Evaluation(fields.Section):
    batch_size: Annotated[PositiveInt, fields.FREE] = 256
    """Episodes evaluated at once."""
    valid_episodes: int = Field(default=16_000, ge=2)
    """Validation episodes, or streams in each order. They are the same for every seed."""
    test_episodes: int = Field(default=80_000, ge=2)
    """Test episodes, or streams in each order."""


_SCHEMA = {
    "": _Top(experiment="fewshot"),
    "data": ClassSource(),
    "second_data": ClassSource(),
    "test_data": _TestData(),
    "images": _Images(),
    "episode": _Episode(),
    "vision": _Vision(),
    "model": _Model(),
    "core": fields.Core(layers=3, heads=16, ff_width=1024),
    "pretrain": _Pretrain(batch_size=64, learning_rate=3e-3, schedule="cosine"),
    "curriculum": _Curriculum(batch_size=24, learning_rate=2e-3, warmup_share=0.1),
    "train": _Train(
        steps=_STEPS,
        batch_size=16,
        learning_rate=(256 * _WARMUP) ** -0.5,
        schedule="inverse_sqrt",
        warmup_share=_WARMUP / _STEPS,
        weight_decay=0.0,
        clip_norm=0.0,
        eval_every=1_000,
    ),
    "eval": _Evaluation(),
}


def schema(config: Mapping[str, Any]) -> fields.Schema:
    """The declarations of a few-shot config's fields.

    Args:
        config: unused, since the fields do not depend on any value.

    Returns:
        The defaults of each section by name, with "" for the top level.
    """
    return _SCHEMA


def defaults() -> ConfigDict:
    """Starts a few-shot config.

    Returns:
        An unlocked config with every field at its default.
    """
    return fields.defaults(_SCHEMA)


def data_sections(config: ConfigDict) -> list[ConfigDict]:
    """The sections that name a data set.

    Args:
        config: a few-shot config.

    Returns:
        `config.data`, and then `config.second_data` if it has a name or a path.
    """
    second = config.second_data
    return [config.data, *([second] if second.name or second.path else [])]


def phase_names(config: ConfigDict) -> list[str]:
    """The phases that run when `config.phases` is empty.

    Args:
        config: a few-shot config.

    Returns:
        "pretrain" and "curriculum", each if it has steps, and then "train". `init_from` skips
        the first two, and `vision.init_from` the first.
    """
    skipped = {
        "pretrain": config.init_from or config.vision.init_from or config.vision.name in GIVEN,
        "curriculum": config.init_from,
    }
    return [name for name, skip in skipped.items() if config[name].steps and not skip] + ["train"]


def settle(config: ConfigDict) -> None:
    """Checks a config, and fills in the fields that follow from its features.

    Args:
        config: a few-shot config with every field.

    Raises:
        InputError: If a value is outside its limits, or two fields conflict.
    """
    fields.check(_SCHEMA, config)
    if not (config.data.name or config.data.path):
        raise NoData("Name a data set with data.name, or a folder of images with data.path.")
    if config.protocol == "delayed":
        length = config.episode.ways * config.episode.shots
        check_range("episode.trim", config.episode.trim, 0, length - 1)
        if config.episode.tasks > 1 or config.test_data.name or config.test_data.path:
            raise InputError("episode.tasks and test_data need the synchronous protocol.")
    elif len(data_sections(config)) > 1:
        raise InputError(f"second_data needs the delayed protocol; got {config.protocol!r}.")
    if config.train.recall_weight and (config.protocol != "delayed" or config.core.layers < 2):
        raise InputError(
            "train.recall_weight needs the delayed protocol and two or more layers; "
            f"got {config.protocol!r} and core.layers {config.core.layers}."
        )
    if config.init_from and config.vision.init_from:
        raise InputError("Set init_from (a whole model) or vision.init_from, not both.")
    _settle_features(config)


def _settle_features(config: ConfigDict) -> None:
    vision, sections = config.vision, data_sections(config)
    tables = [x for x in sections if ClassSource(**x).is_table]
    if tables:
        vision.name = "none"
    for section in (x for x in tables if not x.columns):
        section.columns = feature_tables.feature_columns(section)
    if ClassSource(**config.test_data).is_table:
        config.test_data.columns = config.test_data.columns or config.data.columns
    if vision.name == "none" and len(tables) < len(sections) and (tables or not vision.features):
        raise (InputError if tables else NoData)(
            "Name your features with data.path, as a table, .npz or .npy, or pass them to `train` "
            "as data=. They cannot share a stream with images."
        )
    if vision.name not in GIVEN:
        return
    if "pretrain" in config.phases:
        raise InputError(f"phases cannot hold pretrain: vision.name={vision.name} is not trained.")
    vision.frozen = True
    if not vision.features:
        vision.features = (
            feature_tables.read(tables[0])[0].shape[1]
            if tables
            else backbones.settings(vision.backbone)["hidden_size"]
        )

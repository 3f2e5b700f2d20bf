"""The fields of a few-shot config, at the paper's defaults, and their limits."""

from typing import Any

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.errors import InputError
from srwm_smt.nn.vision import LEAST_IMAGE_SIZE
from srwm_smt.training.experiment import check_phases, phase_fields

PATH_FIELDS = ("data.path", "second_data.path", "vision.init_from")

_STEPS, _WARMUP = 600_000, 5_000


def _data() -> dict[str, Any]:
    switches = {"rotations": False, "invert": False, "mirror": False}
    return {"name": "", "path": "", **switches, "valid_classes": 0, "test_classes": 0}


def defaults() -> ConfigDict:
    """Every field; docs/fewshot.md says what each one means."""
    config = configs.common("fewshot")
    config.protocol = "synchronous"
    config.data, config.second_data = _data(), _data()
    config.images = {"size": 84, "channels": 3, "standardize": False}
    config.episode = {"ways": 5, "shots": 5, "queries": 1, "trim": 0, "trim_together": True}
    config.vision = {
        "name": "conv4",
        "channels": 32,
        "dropout": 0.0,
        "frozen": False,
        "init_from": "",
    }
    config.model = {"width": 256, "label_scale": 1.0, "unit_features": False}
    config.core = configs.core_fields("srwm", layers=3, heads=16, ff_width=1024)
    config.pretrain = phase_fields(
        0, 64, 3e-3, "cosine", temperature=0.1, warp=0.15, offset_weight=0.0
    )
    config.curriculum = phase_fields(0, 24, 2e-3, "constant", shots=5, warmup_share=0.1)
    config.train = phase_fields(
        _STEPS,
        16,
        (256 * _WARMUP) ** -0.5,
        "inverse_sqrt",
        warmup_share=_WARMUP / _STEPS,
        weight_decay=0.0,
        clip_norm=0.0,
        eval_every=1_000,
        recall_weight=0.0,
        feature_noise=0.0,
    )
    config.eval = {"batch_size": 256, "valid_episodes": 16_000, "test_episodes": 80_000}
    return config


def data_sections(config: ConfigDict) -> list[ConfigDict]:
    """`data`, and for a stream that switches, `second_data`."""
    second = config.second_data
    return [config.data, *([second] if second.name or second.path else [])]


def phase_names(config: ConfigDict) -> list[str]:
    """What comes from another run skips the stages that led to it."""
    skipped = {
        "pretrain": config.init_from or config.vision.init_from,
        "curriculum": config.init_from,
    }
    return [name for name, skip in skipped.items() if config[name].steps and not skip] + ["train"]


def settle(config: ConfigDict) -> None:
    """Raises on a value that no run could use. No field follows from the data."""
    configs.check_choice(config, "protocol", ("synchronous", "delayed"))
    configs.check_choice(config, "vision.name", ("conv4", "res12"))
    check_phases(config, ("pretrain", "curriculum", "train"))
    positive = ["episode.shots", "episode.queries", "vision.channels", "model.width"]
    configs.check_range(config, [*positive, "curriculum.shots", "eval.batch_size"], 1)
    configs.check_range(config, ["episode.ways", "eval.valid_episodes", "eval.test_episodes"], 2)
    held_out = [f"{x}.{y}_classes" for x in ("data", "second_data") for y in ("valid", "test")]
    weights = ["pretrain.offset_weight", "train.recall_weight", "train.feature_noise"]
    configs.check_range(config, [*held_out, *weights, "model.label_scale"], 0)
    configs.check_range(config, ["images.size"], LEAST_IMAGE_SIZE)
    configs.check_range(config, ["pretrain.warp"], 0, 1)
    configs.check_range(config, ["vision.dropout"], 0, 0.999)
    configs.check_range(config, ["pretrain.temperature"], 1e-3)
    if config.images.channels not in (1, 3):
        raise InputError(f"images.channels must be 1 or 3, got {config.images.channels}.")
    if not (config.data.name or config.data.path):
        raise InputError("Name a data set with data.name, or a folder of images with data.path.")
    if config.protocol == "delayed":
        length = config.episode.ways * config.episode.shots
        configs.check_range(config, ["episode.trim"], 0, length - 1)
    elif len(data_sections(config)) > 1:
        raise InputError("Only the delayed protocol switches to second_data.")
    if config.train.recall_weight and (config.protocol != "delayed" or config.core.layers < 2):
        raise InputError("train.recall_weight needs the delayed protocol and two or more layers.")
    if config.init_from and config.vision.init_from:
        raise InputError("Set init_from (a whole model) or vision.init_from, not both.")

"""The fields of an SMT config, at the paper's values for natural data, and their limits."""

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.errors import InputError
from srwm_smt.smt.tasks import TASKS, measured_fields
from srwm_smt.smt.updaters import UPDATERS
from srwm_smt.training.experiment import check_phases, phase_fields

MEMORY_CORE = "memory"
"""SMT's own core: an updater and a readout, sized by `config.model`."""

PHASES = ("pretrain", "smt", "dmt", "bptt")
_TASK_PATHS = ("path", "test_path", "targets_path", "test_targets_path")
PATH_FIELDS = ("teacher_from", *(f"task.{name}" for name in _TASK_PATHS))


def defaults() -> ConfigDict:
    """Every field but the task's own; docs/configs.md says what each one means."""
    config = configs.common("smt")
    config.method = "smt"
    config.teacher_from = ""
    config.task = {"name": "", "length": 1024}
    config.model = {
        "width": 256,
        "memory_tokens": 16,
        "context": 256,
        "heads": 8,
        "head_size": 64,
        "encoder": "windowed",
        "encoder_layers": 8,
        "decoder_layers": 4,
        "updater": "transformer",
        "updater_layers": 8,
        "bottleneck": 0,
        "remat": 0,
        "fused_attention": True,
    }
    config.core = configs.core_fields(MEMORY_CORE, width=0, window=0)
    config.pretrain = phase_fields(0, 128, 3e-4, "constant", future=1, splits=0, start_share=1.0)
    config.smt = phase_fields(
        150_000,
        128,
        3e-4,
        "constant",
        future=64,
        splits=1,
        start_share=0.05,
        dynamics_weight=0.1,
        uniformity_weight=0.001,
        memory_noise=0.0,
        detach=False,
        retrain=False,
    )
    config.dmt = phase_fields(
        1_500,
        32,
        3e-5,
        "cosine",
        rollout=256,
        label_every=16,
        truncate=1,
        start_share=0.25,
        dynamics_weight=10.0,
    )
    config.bptt = phase_fields(
        150_000, 128, 3e-4, "constant", rollout=256, truncate=0, start_share=1.0
    )
    config.eval = {"batch_size": 32, "valid_sequences": 256, "test_sequences": 0}
    return config


def phase_names(config: ConfigDict) -> list[str]:
    """SMT then DMT, or BPTT. Another run's teacher is not trained again unless asked."""
    if config.method == "bptt":
        return ["bptt"]
    if (config.init_from or config.teacher_from) and not config.smt.retrain:
        return ["dmt"]
    return ["pretrain", "smt", "dmt"] if config.pretrain.steps else ["smt", "dmt"]


def settle(config: ConfigDict) -> None:
    """Checks `config`, and fills in the fields that follow from the data."""
    _check(config)
    config.task.update(measured_fields(config.task.to_dict()))


def _check(config: ConfigDict) -> None:
    """Raises on a value that no run could use."""
    configs.check_choice(config, "method", ("smt", "bptt"))
    configs.check_choice(config, "model.encoder", ("windowed", "one_pass"))
    TASKS.check(config.task.name)
    UPDATERS.check(config.model.updater)
    sizes = ("width", "memory_tokens", "context", "heads", "head_size")
    positive = [f"model.{x}" for x in config.model if x in sizes or x.endswith("_layers")]
    positive += ["task.length", "eval.batch_size"]
    positive += ["pretrain.future", "smt.future", "dmt.label_every", "bptt.rollout"]
    not_negative = ["eval.valid_sequences", "eval.test_sequences", "pretrain.splits"]
    not_negative += ["smt.splits", "smt.dynamics_weight", "smt.uniformity_weight"]
    not_negative += ["dmt.truncate", "bptt.truncate", "dmt.dynamics_weight", "smt.memory_noise"]
    not_negative += ["model.bottleneck", "model.remat", "core.width", "core.window"]
    check_phases(config, PHASES)
    configs.check_range(config, positive, 1)
    configs.check_range(config, not_negative, 0)
    configs.check_range(config, [f"{x}.start_share" for x in PHASES], 0, 1)
    configs.check_range(config, ["dmt.rollout"], 2)
    if config.teacher_from and config.method == "bptt":
        raise InputError("BPTT has no teacher, so teacher_from must be empty.")
    if config.model.head_size % 4:
        raise InputError(
            "model.head_size must be a multiple of 4, since half of it turns in pairs, "
            f"got {config.model.head_size}."
        )

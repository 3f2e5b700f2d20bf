"""The fields of a reinforcement-learning config, at the paper's defaults, and their limits."""

from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt.errors import InputError
from srwm_smt.rl import impala, procgen
from srwm_smt.training.experiment import check_phases, phase_fields

PATH_FIELDS = ()


def defaults() -> ConfigDict:
    """Every field; docs/rl.md says what each one means."""
    config = configs.common("rl")
    config.env = {
        "name": "procgen",
        "games": "bigfish,fruitbot,maze,leaper,plunder,starpilot",
        "mode": "easy",
        "levels": 200,
        "threads": 4,
        "cues": 4,
        "least_delay": 10,
        "most_delay": 15,
    }
    config.vision = {"channels": 16, "blocks": 2, "patch": 1, "standardize": False}
    config.model = {"features": 256, "width": 128, "lstm_width": 256}
    config.model.update(reset_every=0, truncate=0)
    config.core = configs.core_fields("srwm", heads=8, ff_width=512)
    config.core.update(softmax_input=True, eps=1e-5)
    config.actors = {"envs": 48, "threads": 2, "lag": 1, "timeout_seconds": 600.0}
    config.train = phase_fields(
        187_500,  # 300 million frames.
        32,
        6e-4,
        "linear",
        warmup_share=0.0,
        weight_decay=0.0,
        clip_norm=40.0,
        eval_every=6_250,
        unroll=50,
        optimizer="rmsprop",
        eps=0.01,
        discount=0.99,
        value_weight=0.25,
        entropy_weight=0.01,
    )
    config.eval = {"episodes": 200, "valid_episodes": 50, "envs": 50}
    config.eval.update(most_steps=0, baselines=False)
    return config


def phase_names(config: ConfigDict) -> list[str]:
    """An agent has one phase."""
    return ["train"]


def settle(config: ConfigDict) -> None:
    """Raises on a value that no run could use, and writes `env.games` in one way."""
    check_phases(config, ["train"])
    configs.check_choice(config, "train.optimizer", impala.OPTIMIZERS)
    sizes = ["vision.channels", "vision.patch", "model.features", "model.width", "model.lstm_width"]
    counts = ["actors.envs", "actors.threads", "env.threads", "train.unroll"]
    episodes = ["eval.episodes", "eval.valid_episodes", "eval.envs"]
    configs.check_range(config, [*sizes, *counts, *episodes], 1)
    optional = ["vision.blocks", "model.reset_every", "model.truncate", "eval.most_steps"]
    weights = ["train.value_weight", "train.entropy_weight", "core.eps"]
    configs.check_range(config, [*optional, *weights, "actors.lag", "env.least_delay"], 0)
    configs.check_range(config, ["train.discount"], 0, 1)
    configs.check_range(config, ["train.eps"], 1e-30)
    configs.check_range(config, ["actors.timeout_seconds"], 0.001, 1e9)
    configs.check_range(config, ["env.cues"], 2)
    configs.check_range(config, ["env.most_delay"], config.env.least_delay)
    if config.core.dropout:
        raise InputError("core.dropout must be 0: the learner has to replay the actor's policy.")
    if config.actors.envs % config.actors.threads:
        raise InputError(
            f"actors.envs, {config.actors.envs}, must be a multiple of actors.threads, "
            f"{config.actors.threads}."
        )
    if config.env.name == "procgen":
        _settle_procgen(config)


def _settle_procgen(config: ConfigDict) -> None:
    games = config.env.games.lower().replace(",", " ").split()
    if not games or len(set(games)) < len(games):
        raise InputError(f"env.games must name each game once, got {config.env.games!r}.")
    for game in games:
        procgen.task_name(game, config.env.mode)
    config.env.games = ",".join(games)
    held_out = min(min(firsts) for firsts in procgen.FIRST_LEVELS.values())
    if not 0 <= config.env.levels <= held_out:
        raise InputError(
            f"env.levels must be from 1 to {held_out}, where the held-out levels start, or 0 for "
            f"no limit; got {config.env.levels}."
        )
    if config.actors.envs % len(games):
        raise InputError(
            f"actors.envs, {config.actors.envs}, must be a multiple of the {len(games)} games, "
            "so that each is played equally."
        )

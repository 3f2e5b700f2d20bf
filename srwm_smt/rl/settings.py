"""The fields of a reinforcement-learning config. The defaults are the paper's."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from ml_collections import ConfigDict
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from srwm_smt import fields
from srwm_smt.config import check_range
from srwm_smt.environments import gym, procgen
from srwm_smt.errors import InputError


class _Environment(fields.Section):
    name: str = "procgen"
    """`procgen`, `recall`, or an id in `library`, such as `MazeExploration-v0`."""
    library: Literal["envpool", "gymnasium"] = "envpool"
    """Where an id is looked up."""
    observed: str = ""
    """The entries of a Gymnasium vector that the agent sees, such as `0,2`. Empty means all."""
    shape: Annotated[list[PositiveInt], fields.MEASURED] = Field(default=[])
    """Of a Gymnasium observation. Empty measures it, and the run stores it."""
    actions: Annotated[NonNegativeInt, fields.MEASURED] = 0
    """The same for the number of actions."""
    space: Annotated[str, fields.MEASURED, Field(pattern=r"^$|^\[.*\]$")] = ""
    """The same for an observation's parts, as JSON, by which `Run.step` reads raw ones."""
    games: str = "bigfish,fruitbot,maze,leaper,plunder,starpilot"
    """ProcGen's games, separated by commas."""
    mode: str = "easy"
    """ProcGen's `easy`, `hard`, `extreme` or `memory`."""
    levels: int = 200
    """Training levels, at most 1,000. 0 draws from all 2³¹, which may include a held-out one."""
    threads: Annotated[PositiveInt, fields.FREE] = 4
    """envpool's threads in each pool. An actor has a pool for each of its games."""
    cues: int = Field(default=4, ge=2)
    """The number of cues in the recall task."""
    least_delay: NonNegativeInt = 10
    """The fewest blank steps after a cue."""
    most_delay: int = 15
    """The most blank steps after a cue."""


class _Vision(fields.Section):
    channels: PositiveInt = 16
    """The first stage's channels. The other two have twice as many."""
    blocks: NonNegativeInt = 2
    """Residual blocks in a stage."""
    patch: PositiveInt = 1
    """Reads each n × n square as one pixel. The paper does not."""
    standardize: bool = False
    """Centres each picture's colours, and standardises the last maps and the features. The paper
    does not."""


class _Model(fields.Section):
    features: PositiveInt = 256
    """The size of the encoder's output."""
    width: PositiveInt = 128
    """The core's width."""
    lstm_width: PositiveInt = 256
    """The width of the `lstm` core, which has one layer."""
    reset_every: NonNegativeInt = 0
    """Resets the state every n steps of an episode. 0 does not."""
    truncate: NonNegativeInt = 0
    """Cuts the gradient every n steps of an unroll. 0 never cuts."""


class _Core(fields.Core):
    eps: Annotated[NonNegativeFloat, fields.RULE] = 1e-5
    """Added to the sum that normalises DeltaNet's features."""


class _Actors(fields.Section):
    envs: PositiveInt = 48
    """Each host's environments: a multiple of the games, and of the threads."""
    threads: PositiveInt = 2
    """Each host's actor threads."""
    lag: NonNegativeInt = 1
    """A round of play starts this many updates before the first batch that needs it."""
    timeout_seconds: Annotated[float, Field(ge=0.001, le=1e9), fields.FREE] = 600.0
    """An actor that is silent for this long stops the run."""


class _Train(fields.PhaseFields):
    unroll: PositiveInt = 50
    """T, the steps in an unroll."""
    optimizer: Literal["rmsprop", "adam"] = "rmsprop"
    """RMSProp is PyTorch's, with ε outside the root."""
    eps: float = Field(default=0.01, gt=0)
    """The optimiser's ε."""
    discount: fields.Fraction = 0.99
    """The discount factor γ."""
    value_weight: NonNegativeFloat = 0.25
    """The weight of the value loss. The loss is a sum over the batch and time."""
    entropy_weight: NonNegativeFloat = 0.01
    """The weight of the entropy bonus."""
    reward_scale: NonNegativeFloat = 0.0
    """Multiplies the learner's rewards. 0 clips them to ±1 instead, as the paper does."""


class _Evaluation(fields.Section):
    episodes: PositiveInt = 200
    """Episodes of each game, on each range of training or test levels."""
    valid_episodes: PositiveInt = 50
    """Episodes of each game, on the validation levels."""
    envs: PositiveInt = 50
    """Environments that play at once."""
    most_steps: NonNegativeInt = 0
    """A limit on each environment's steps, which truncates its last episode. 0 sets none."""
    baselines: bool = False
    """Also tests random actions, and the best constant action."""
    select: bool = False
    """Deploys the weights with the best validation score. The paper deploys the last."""


_SCHEMA = {
    "": fields.Common(experiment="rl"),
    "env": _Environment(),
    "vision": _Vision(),
    "model": _Model(),
    "core": _Core(heads=8, ff_width=512, softmax_input=True),
    "actors": _Actors(),
    "train": _Train(
        steps=187_500,  # 300 million frames.
        learning_rate=6e-4,
        schedule="linear",
        warmup_share=0.0,
        weight_decay=0.0,
        clip_norm=40.0,
        eval_every=6_250,
    ),
    "eval": _Evaluation(),
}


def schema(config: Mapping[str, Any]) -> fields.Schema:
    """The declarations of an agent's config's fields.

    Args:
        config: unused, since the fields do not depend on any value.

    Returns:
        The defaults of each section by name, with "" for the top level.
    """
    return _SCHEMA


def defaults() -> ConfigDict:
    """Starts an agent's config.

    Returns:
        An unlocked config with every field at its default.
    """
    return fields.defaults(_SCHEMA)


def phase_names(config: ConfigDict) -> list[str]:
    """The phases that run when `config.phases` is empty.

    Args:
        config: an agent's config.

    Returns:
        ["train"].
    """
    return ["train"]


def settle(config: ConfigDict) -> None:
    """Checks a config, normalises `env.games`, and measures a Gymnasium environment, in place.

    Args:
        config: an agent's config with every field.

    Raises:
        InputError: If a value is outside its limits, or two fields conflict.
    """
    fields.check(_SCHEMA, config)
    check_range("env.most_delay", config.env.most_delay, config.env.least_delay)
    if config.core.dropout:
        raise InputError(
            "core.dropout must be 0, since the learner replays the actor's policy; "
            f"got {config.core.dropout}."
        )
    if config.actors.envs % config.actors.threads:
        raise InputError(
            f"actors.envs, {config.actors.envs}, must be a multiple of actors.threads, "
            f"{config.actors.threads}."
        )
    if config.env.name == "procgen":
        _settle_procgen(config)
    elif config.env.library == "gymnasium" and config.env.name != "recall":
        gym.measure(config.env)
    if config.env.observed and not config.env.actions:
        raise InputError("env.observed needs an environment of env.library=gymnasium.")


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

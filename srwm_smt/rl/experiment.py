"""Joins a config's games, agent, actors and learner for the one training loop."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt.environments import gym
from srwm_smt.environments.interface import Frame
from srwm_smt.environments.suite import Suite
from srwm_smt.errors import InputError, check_vectors
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.rl import animation, impala
from srwm_smt.rl.actor import Policy, stacked
from srwm_smt.rl.agent import Agent
from srwm_smt.rl.collector import Collector
from srwm_smt.rl.evaluation import Evaluation, greedy
from srwm_smt.training import mesh, programs
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Phase

_MOST_ANIMATED_STEPS = 150


def _is_batch(observations: Any, shape: tuple[int, ...]) -> bool:
    """Whether they are numbers [B, *shape] already, and not an environment's own."""
    try:
        array = np.asarray(observations)
    except ValueError:
        return False
    return array.shape[1:] == shape and array.dtype != object


class RLExperiment(Experiment):
    """One agent on all games of a suite."""

    @staticmethod
    def point_at(config: ConfigDict, data: Any) -> Any:
        if not callable(data):
            raise InputError(
                f"data must be a function that returns a new environment; got {data!r}."
            )
        config.env.update(name=gym.FACTORY, library="gymnasium")
        return data

    @staticmethod
    def take_data(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> Any:
        gym.measure(config.env, data)
        return data

    def __init__(
        self, config: ConfigDict, data_dir: Any = None, data: Any = None, kept: Any = None
    ) -> None:
        self.suite, self._factory = Suite(config.env, data), data
        super().__init__(config, lambda: Agent(config, self.suite.spec, nnx.Rngs(config.seed)))
        self.policy = Policy(self.model)
        self._writes = jax.jit(lambda params, frames: self.model(params).inspect(*frames))
        if self.suite.has_levels:
            self.splits = ("train", *self.splits)

    @functools.cached_property
    def _read(self) -> Any:
        return gym.reader(self.config.env, self._factory)

    def step_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != 3:
            raise InputError(
                "An agent's `step` takes observations, rewards and elapsed, and state= by name."
            )
        (observations, rewards, elapsed), spec = inputs, self.suite.spec
        if self.config.env.actions and not _is_batch(observations, spec.shape):
            observations = self._read(observations)
        observations, rewards, elapsed = map(np.asarray, (observations, rewards, elapsed))
        check_vectors("An observation", observations, spec.shape)
        if spec.is_picture and observations.max() <= 1 and (observations % 1).any():
            raise InputError("A picture must hold whole numbers to 255; got fractions to 1.")
        check_vectors("A reward", rewards, ())
        check_vectors("elapsed", elapsed, ())
        observations = observations if spec.is_picture else observations.astype(np.float32)
        return observations, rewards, elapsed

    def check_kernels(self) -> None:
        frames = self._blank_frames(2, self.config.train.unroll + 1)
        verify_kernels(lambda params: self.model(params)(*frames), self.initial_params)

    def _blank_frames(self, *shape: int) -> Frame:
        spec = self.suite.spec
        observations = np.zeros(shape + spec.shape, np.uint8 if spec.is_picture else np.float32)
        return Frame(observations, np.zeros(shape, np.float32), np.zeros(shape, np.int32))

    def _state_shapes(self, count: int) -> Any:
        return jax.eval_shape(lambda x: self.model(x).initial_state(count), self.initial_params)

    def _unroll(self, params: Params) -> impala.Unroll:
        length = self.config.train.unroll
        frames = self._blank_frames(1, length + 1)
        logits = np.zeros((1, length, self.suite.spec.actions), np.float32)
        return impala.Unroll(
            frames, frames.elapsed[:, 1:], logits, self._state_shapes(1), frames.reward[:, 1:]
        )

    def size_fields(self, section: str = "") -> list[str]:
        model = ["model.features", "model.width", "model.lstm_width", "core.ff_width"]
        own = {"train": ["train.batch_size", "train.unroll", "actors.envs"], "eval": ["eval.envs"]}
        return [*own.get(section, []), *model, "vision.channels"]

    def programs(self) -> Iterator[programs.Program]:
        actors, settings = self.config.actors, self.config.eval
        params = mesh.shapes_on_one_device(self.initial_params)
        players = {
            1: ("The report's episode", ""),
            min(settings.envs, settings.valid_episodes): ("The evaluation", "eval"),
            min(settings.envs, settings.episodes): ("The evaluation", "eval"),
            actors.envs // actors.threads: ("An actor", "train"),
        }
        for count, (title, section) in players.items():
            state = mesh.shapes_on_one_device(self._state_shapes(count))
            arguments = params, self._blank_frames(count), state
            yield programs.trace(title, self.size_fields(section), self.policy.step, *arguments)
        frames = self._blank_frames(1, _MOST_ANIMATED_STEPS)
        yield programs.trace("The report's gates", self.size_fields(), self._writes, params, frames)

    def phases(self) -> list[Phase]:
        train = self.config.train

        def loss(params: Params, unroll: impala.Unroll, key: jax.Array) -> tuple[jax.Array, Any]:
            names = ("discount", "value_weight", "entropy_weight", "reward_scale")
            weights = {name: train[name] for name in names}
            summed, metrics = impala.loss(self.model(params), unroll, **weights)
            return summed * train.accumulate, metrics  # The loop averages micro-batches.

        optimizer = functools.partial(impala.optimizer, name=train.optimizer, eps=train.eps)
        collect = functools.partial(Collector, self.config, self.suite, self.policy)
        criterion = (lambda metrics: -metrics["score"]) if self.config.eval.select else None
        parts = {"draw": None, "collect": collect, "loss": loss, "criterion": criterion}
        return [self.configured_phase("train", optimizer, example=self._unroll, **parts)]

    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        evaluation = Evaluation(self.suite, self.config.eval, split)
        params = mesh.on_one_device(params)
        metrics = evaluation.metrics(lambda: greedy(self.policy, params))
        wanted = split == "test" and self.config.eval.baselines
        return metrics | evaluation.baselines() if wanted else metrics

    def report_files(self, params: Params, test_metrics: dict[str, Any]) -> dict[str, Any]:
        params = mesh.on_one_device(params)
        animations = {}
        for game in self.suite.games:
            frames, actions = self._episode(params, game)
            # Padded to one length, so that all games share a compilation.
            last = np.minimum(np.arange(_MOST_ANIMATED_STEPS), len(actions) - 1)
            writes = jax.device_get(self._writes(params, Frame(*(x[:, last] for x in frames))))
            animations[game] = animation.gif_text(
                frames.observation[0, :-1],
                actions,
                frames.reward[0, 1:],
                None if writes is None else writes.gates[:, 0, : len(actions)],
            )
        return {"analysis.json": {"animations": animations}}

    def _episode(self, params: Params, game: str) -> tuple[Frame, np.ndarray]:
        """The start of a test episode: frames [1, T + 1] and actions [T]."""
        settings, levels = self.config.eval, self.suite.level_ranges("test")[0]
        environment = Evaluation(self.suite, settings, "test").start(game, levels, 1)
        player, frames, actions = greedy(self.policy, params), [environment.reset()], []
        for _ in range(min(settings.most_steps or _MOST_ANIMATED_STEPS, _MOST_ANIMATED_STEPS)):
            actions.append(player(frames[-1]))
            frames.append(environment.step(actions[-1]))
            if frames[-1].elapsed == 0:
                break
        return stacked(frames), np.concatenate(actions)

"""What a method gives `train` and `load`."""

import abc
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import optax
from ml_collections import ConfigDict

from srwm_smt.training import memory, optimizers, parameters
from srwm_smt.training.parameters import Params
from srwm_smt.training.programs import Program
from srwm_smt.training.step import Phase


class Experiment(abc.ABC):
    """One config's data and model. Parameters stay outside, and are passed to each method.

    Attributes:
        config: the resolved config.
        initial_params: the parameters of a new model.
        model: params → the whole Flax module.
    """

    splits: tuple[str, ...] = ("valid", "test")
    """The data splits whose metrics results.json holds."""
    kept: Mapping[str, str] = types.MappingProxyType({})
    """The text of each file without which the model is of no use, by name."""
    encodings: Mapping[str, str] = types.MappingProxyType({})
    """The encoding in which each of the user's text files is read, by path."""

    @staticmethod
    @abc.abstractmethod
    def point_at(config: ConfigDict, data: Any) -> Any:
        """Makes `config` name a program's `data`. Returns that, or None if it is now in files."""

    @staticmethod
    @abc.abstractmethod
    def take_data(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> Any:
        """Measures that `data` into `config`, and returns it as the constructor takes it.

        `began` is the stored config of a run that has trained already, or empty.
        """

    @staticmethod  # noqa: B027
    def locate(config: ConfigDict, data_dir: Path, is_new: bool) -> None:
        """Gives `config` the path of any published file, and a new run what its sizes follow."""

    @staticmethod  # noqa: B027
    def check_source(config: ConfigDict, trained: Mapping[str, Any], source: str) -> None:
        """Refuses to start from the weights of `source`, whose config was `trained`."""

    def __init__(self, config: ConfigDict, make_model: Callable[[], Any]) -> None:
        self.config = config
        model = memory.built(make_model, config, self.size_fields())
        self.initial_params, self.model = parameters.split(model)

    @abc.abstractmethod
    def phases(self) -> list[Phase]:
        """The phases of training, in order."""

    def check_data(self) -> None:  # noqa: B027
        """Reads any data, so that a fault in it shows before anything is written."""

    @abc.abstractmethod
    def step_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        """A user's inputs [B, ...] for one step, checked and as the deployed model takes them."""

    def step_outputs(self, *outputs: Any) -> tuple[Any, ...]:
        """That step's outputs, in the user's units."""
        return outputs

    def calibrate(self, params: Params, step: int) -> None:  # noqa: B027
        """Completes `kept` with what validation data says of the weights deployed at `step`."""

    @abc.abstractmethod
    def check_kernels(self) -> None:
        """Runs `verify_kernels` on whatever training will call."""

    @abc.abstractmethod
    def size_fields(self, section: str = "") -> list[str]:
        """The config fields with which the model grows, and the work of a phase or of "eval"."""

    @abc.abstractmethod
    def programs(self) -> Iterator[Program]:
        """What `evaluate` and `report_files` will compute, and anything else but the steps."""

    @abc.abstractmethod
    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        """Metrics on one of `splits`: numbers, and lists for curves."""

    def deployed(self, params: Params) -> Any:
        """The Flax module that a user runs."""
        return self.model(params)

    @abc.abstractmethod
    def report_files(self, params: Params, test_metrics: dict[str, Any]) -> dict[str, Any]:
        """The content of each further JSON file that the report reads, by file name."""

    def diagnosis(
        self, results: dict[str, Any], validations: Mapping[str, Mapping[str, float]]
    ) -> tuple[list[str], dict[str, Any]]:
        """Sentences on the run's `results` and phases, and the overrides to try first."""
        return [], {}

    def starting_params(self, read: Callable[[str, Params], Params]) -> Params:
        """Where a new run starts. `read(workdir, like)` gives those parameters of another run."""
        source = self.config.init_from
        return read(source, self.initial_params) if source else self.initial_params

    def configured_phase(
        self, name: str, optimizer: Callable[..., optax.GradientTransformation], **rest: Any
    ) -> Phase:
        """The phase of the section `name`. `optimizer` takes a rate, a decay and a clip norm."""
        section = self.config[name]
        horizon = section.schedule_steps or section.steps
        shape = functools.partial(optimizers.schedule, section.schedule, section.learning_rate)
        rate = shape(horizon, section.warmup_share)
        if section.steps > horizon and section.schedule in ("cosine", "linear"):  # Then at 0.
            again = shape(section.steps - horizon, section.warmup_share)
            rate = optax.join_schedules([rate, again], [horizon])
        regularization = {"weight_decay": section.weight_decay, "clip_norm": section.clip_norm}
        return Phase(
            name=name,
            steps=section.steps,
            batch_size=section.batch_size,
            optimizer=optimizer(rate, **regularization),
            accumulate=section.accumulate,
            eval_every=section.eval_every,
            shard_state=self.config.shard_state,
            schedule=rate,
            **rest,
        )

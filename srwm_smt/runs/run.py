"""A trained model, opened from its run folder or from an exported file."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict
from PIL import Image

from srwm_smt import config as configs
from srwm_smt.data import folders
from srwm_smt.errors import InputError
from srwm_smt.fewshot.classify import Classification, classify
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.run_folder import Record
from srwm_smt.runs import contents, methods, own_data, saved
from srwm_smt.smt import portable
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.model import build_model
from srwm_smt.smt.teacher import Teacher
from srwm_smt.storage import PathLike, as_path
from srwm_smt.tasks.task import Deployed, Prediction, Task
from srwm_smt.training import mesh, parameters
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params

Kind = TypeVar("Kind", bound=Experiment)


class Run:
    """A run's deployed model, read from its newest checkpoint. Get one from `train` or `load`."""

    def __init__(
        self, path: Path, experiment: Experiment, found: saved.Saved, data: Any = None
    ) -> None:
        self._path, self._experiment, self._data = path, experiment, data
        params = parameters.fitted(found.params, experiment.initial_params, str(path))
        self._params, self._progress = jax.device_put(params, mesh.replicated()), found.progress
        self._found = found._replace(params=self._params)

    @property
    def config(self) -> ConfigDict:
        """The resolved config."""
        return self._experiment.config

    @property
    def model(self) -> Any:
        """The deployed Flax module.

        For SMT: (inputs [B, T], state) → (logits [B, T, V], state), or on vectors [B, T, F],
        means and deviations [B, T, 2, F]. For few-shot learning:
        (features [B, T, F], labels [B, T], state) → (logits [B, T, ways], state), where
        `model.features` takes images. For an agent: (observations [B, T, ...], rewards [B, T],
        elapsed [B, T], state) → (logits [B, T, actions], values [B, T], state).
        Each has `initial_state(batch_size)`.
        """
        return self._experiment.deployed(mesh.on_one_device(self._params))

    @property
    def teacher(self) -> Teacher:
        """The `smt.Teacher` of an SMT run. Any other run raises `InputError`."""
        experiment = self._needs(SMTExperiment, "have a teacher")
        if self.config.method != "smt":
            raise InputError(f"{self._path} holds a BPTT run, which has no teacher.")
        return experiment.model(mesh.on_one_device(self._params)).teacher

    @property
    def results(self) -> dict[str, Any] | None:
        """What results.json holds, if training has written it."""
        return self._found.results

    def step(self, *inputs: Any, state: Any = None) -> tuple[Any, ...]:
        """`model`, compiled, on one input of each stream: no argument or result has the axis T.

        Args:
            *inputs: those of `model`, each [B, ...], and checked as in training. An agent also
                takes a list of its Gymnasium environment's own observations.
            state: what the previous call returned. None means the initial state.

        Returns:
            The outputs of `model`, each [B, ...], and then the new state.
        """
        if not inputs or not all(np.iterable(x) and not isinstance(x, str) for x in inputs):
            raise InputError("`step` takes a batch of inputs: for one stream, pass [input].")
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((inputs, state))):
            return self._step(*map(jnp.asarray, inputs), state=state)
        inputs = self._experiment.step_inputs(*inputs)
        if len(sizes := {len(x) for x in (*inputs, *jax.tree.leaves(state))}) > 1:
            raise InputError(f"The inputs and the state must have one batch size; got {sizes}.")
        *outputs, state = self._step(*map(jnp.asarray, inputs), state=state)
        return *self._experiment.step_outputs(*outputs), state

    @functools.cached_property
    def _step(self) -> Callable[..., tuple[Any, ...]]:
        def step(params: Params, *inputs: jax.Array, state: Any) -> tuple[Any, ...]:
            model = self._experiment.deployed(params)
            *outputs, state = model(*(x[:, None] for x in inputs), state)
            return *(y[:, 0] for y in outputs), state

        return functools.partial(jax.jit(step), mesh.on_one_device(self._params))

    def export(self, path: PathLike) -> None:
        """Writes the weights, config and results as one safetensors file, which `load` opens.

        It holds any tokenizer, and of each path only the file's name.

        Args:
            path: local or gs://, ending in .safetensors.
        """
        with contextlib.suppress(InputError):  # An interrupted run may not have its data.
            self._calibrate()
        saved.export(path, self._experiment, self._found)

    def functions(self) -> portable.Functions:
        """An SMT run's RNN as `params`, and `initial_state` and `step` as pure functions of them.

        Returns:
            Those three. `step` takes and gives values in the units of your data.
        """
        return portable.functions(self.model, self._needs(SMTExperiment, "give functions").task)

    def export_jax(self, folder: PathLike) -> None:
        """Writes an SMT run's RNN, with its weights and scaling, through `jax.export`.

        The files initial_state.jax, inputs [B, ...] → state, and step.jax, (inputs, state) →
        (outputs, state), take any B and run without this library. A state is a list of arrays.

        Args:
            folder: local or gs://.
        """
        task = self._needs(SMTExperiment, "be exported as JAX functions").task
        plain = configs.copied(self.config, {"core.implementation": "scan"})
        _, model = parameters.split(build_model(plain, task, nnx.Rngs(0)))
        portable.export(as_path(folder), model(mesh.on_one_device(self._params)).rnn, task)

    def evaluate(self) -> dict[str, Any]:
        """Evaluates the deployed model again. It warns if the data has changed since training.

        Returns:
            What results.json holds: the progress, and metrics such as "test/loss".
        """
        digests = contents.digests(self.config, self._data)
        for name in contents.changed(self._found.record, self.config, digests):
            warnings.warn(f"The data changed: this run did not train with {name}.", stacklevel=2)
        self._calibrate()
        return self._results(self._experiment.evaluate(self._params, "test"))

    def _calibrate(self) -> None:
        self._experiment.calibrate(self._params, self._progress.deployed_step)

    def _results(self, test: dict[str, Any]) -> dict[str, Any]:
        progress, phases = self._progress, methods.phase_names(self.config)
        ends = progress.ends({name: self.config[name].steps for name in phases})
        results = {
            "step": progress.step,
            "finished": progress.step == ends[phases[-1]],
            "deployed_step": progress.deployed_step,
            "train_seconds": round(progress.seconds, 1),
            "parameters": parameters.count(self.model),
        }
        for split in self._experiment.splits:
            metrics = test if split == "test" else self._experiment.evaluate(self._params, split)
            for name, x in metrics.items():
                if not isinstance(x, list):
                    results[name if name.startswith("baseline/") else f"{split}/{name}"] = x
        for phase, metrics in self._validations.items() if len(phases) > 1 else ():
            shown = (name for name in ("loss", "accuracy", "squared_error") if name in metrics)
            results |= {f"after/{phase}/{name}": metrics[name] for name in shown}
        return results

    @property
    def _validations(self) -> dict[str, dict[str, float]]:
        """The last of each phase, in the phases' order."""
        found = self._progress.validations
        return {name: found[name] for name in methods.phase_names(self.config) if name in found}

    def predict(self, inputs: Any, *, coverage: float = 0.9) -> Prediction:
        """An SMT run's predictions, in the units of your data.

        Args:
            inputs: a batch of sequences, as an array [B, T, ...] or a list of unequal ones. For
                a run on a table, its recent rows: a file, a data frame, a dictionary of columns,
                or an array [rows, columns] or [B, rows, columns] of `task.targets` and then the
                other `task.inputs`.
            coverage: the probability that an interval should hold the truth.

        Returns:
            A `Prediction` for each step, or for each sequence if training had one target for it.
            For a table it is [horizon, targets], after an axis B or an axis of series.
        """
        experiment = self._needs(SMTExperiment, "predict")
        try:
            self._calibrate()
        except InputError as error:
            message = f"The intervals are NaN: training stopped before it calibrated them. {error}"
            warnings.warn(message, stacklevel=2)
        return experiment.task.predict(experiment.on_arrays(self._params, coverage), inputs)

    def sample(
        self,
        prompt: str = "",
        *,
        length: int = 400,
        temperature: float = 0.8,
        top_k: int = 0,
        seed: int = 0,
    ) -> str:
        """Generates from an SMT run.

        Args:
            prompt: text, or for other tasks numbers with spaces between.
            length: how many tokens to add.
            temperature: 0 is greedy.
            top_k: keeps only this many of the likeliest tokens. 0 keeps all.
            seed: of the random draws.

        Returns:
            `prompt` and its continuation, or its answer where the task asks for one.
        """
        configs.check_range("length", length, 0, 2**31 - 1)
        task, model = self._sampler("sample", temperature, top_k, seed)
        return task.sample(model, prompt, length)

    def draw(
        self,
        image: Any = None,
        *,
        count: int = 8,
        temperature: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
    ) -> Image.Image:
        """Generates images from an SMT run on images.

        Args:
            image: as for `classify`. Three more rows then complete its first quarter, half and
                three quarters, which are tinted. Each of those rows starts with the whole image.
            count: images in a row.
            temperature: 0 is greedy.
            top_k: keeps only this many of the likeliest tokens. 0 keeps all.
            seed: of the random draws.

        Returns:
            A sheet whose first row has new images.
        """
        configs.check_range("count", count, 1)
        task, model = self._sampler("draw", temperature, top_k, seed)
        return task.draw(model, image, count)

    def _sampler(
        self, action: str, temperature: float, top_k: int, seed: int
    ) -> tuple[Task, Deployed]:
        options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "seed": seed}
        for name, value in options.items():
            configs.check_range(name, value, 0, 2**31 - 1)
        experiment = self._needs(SMTExperiment, action)
        return experiment.task, experiment.on_arrays(self._params, **options)

    def classify(
        self, examples: Mapping[Hashable, Sequence[Any]], images: Sequence[Any], *, like: str = ""
    ) -> Classification:
        """Shows a few-shot model labelled examples, and returns its labels for new images.

        Args:
            examples: one or more images for each label, of at most `episode.ways` labels.
            images: those to label. An image is a path, a Pillow image, or an array [H, W] or
                [H, W, C] of whole numbers to 255 or fractions to 1. A run on a table of features
                takes a vector [F] in place of each image.
            like: which of a delayed run's data sets the images resemble; by default the first.

        Returns:
            `labels`, one for each image, and `probabilities` [images, labels] in the order
            of `examples`.
        """
        experiment = self._needs(FewShotExperiment, "classify")
        return classify(experiment, self._params, examples, images, like)

    def _needs(self, kind: type[Kind], action: str) -> Kind:
        if not isinstance(self._experiment, kind):
            raise InputError(
                f"{self._path} holds a {self.config.experiment} run, which cannot {action}."
            )
        return self._experiment


def load(
    workdir: PathLike,
    *,
    data_dir: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    data: Any = None,
) -> Run:
    """Opens a run. If its config file registers a part, `load_config` that file first.

    An exported file needs that for a task only to evaluate.

    Args:
        workdir: a run folder, a file from `Run.export`, or a model that comes with the library:
            "pretrained:shakespeare", "pretrained:omniglot" or "pretrained:parity".
        data_dir: where data sets are; by default `SRWM_SMT_DATA_DIR`, else where training looked.
        overrides: values by dotted field name, such as {"task.length": 128} to evaluate on longer
            sequences. The weights must still fit. Nothing is written, and `results` is None.
        data: as for `train`. Only `evaluate` needs it.

    Returns:
        The `Run`.
    """
    path = saved.located(workdir)
    found = saved.read(path)
    config = methods.resolve(contents.relocated(found.record, path))
    if overrides:
        stored, found = methods.unused_fields(config), found._replace(results=None)
        config = methods.resolve(configs.override(config, overrides))
        for name, error in methods.unused_fields(config).items():
            if name not in stored:
                raise error
    if data is not None:
        began = Record(config=config.to_dict(), chosen=list(configs.flatten(config)))
        config, data = own_data.complete(config, data, began)
    data_dir = folders.data_dir(data_dir, fallback=found.record.data_dir)
    return Run(path, methods.experiment(config, data_dir, data, found.kept), found, data)

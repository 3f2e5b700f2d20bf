"""From a config to a model, its phases of training, its evaluation and its samples."""

import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt import nn
from srwm_smt.data import batches, examples, frames, text
from srwm_smt.data.given_sequences import Given
from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.errors import InputError, check_ids, check_vectors, unknown_name
from srwm_smt.nn.cores import make_core
from srwm_smt.nn.transformer import Transformer
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.run_folder import INTERVALS_FILE
from srwm_smt.smt import diagnosis, evaluation, intervals, networks, phases
from srwm_smt.smt.forecasts import Forecaster
from srwm_smt.smt.generation import generate
from srwm_smt.smt.phases import MEMORY_CORE
from srwm_smt.smt.samples import Sampler
from srwm_smt.smt.settings import phase_names
from srwm_smt.smt.task import Task
from srwm_smt.smt.task_fields import TASK_FIELDS
from srwm_smt.smt.tasks import TASKS, located
from srwm_smt.smt.teacher import MemorySpace, Teacher
from srwm_smt.smt.updaters import UPDATERS
from srwm_smt.training import hosts, mesh, optimizers, parameters, programs
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Phase

_CALIBRATION_SEQUENCES = 2048


def build_model(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> networks.Model:
    """The RNN, and for SMT its teacher, with new parameters."""
    sizes, dtype = config.model, jnp.dtype(config.dtype)
    width, memory_shape = sizes.width, (sizes.memory_tokens, sizes.width)
    shared = {"fused_attention": sizes.fused_attention, "dtype": dtype, "rngs": rngs}
    transformer = functools.partial(
        Transformer, width, heads=sizes.heads, head_size=sizes.head_size, **shared
    )
    space = functools.partial(MemorySpace, memory_shape, sizes.bottleneck, rngs)
    core: nn.Core
    inner_width = outer_width = width
    if config.core.name == MEMORY_CORE:
        updater = _updater(sizes, transformer, dtype, rngs)
        readout = transformer(layers=sizes.decoder_layers, causal=True)
        core = networks.MemoryCore(updater, readout, space(), rngs, sizes.remat or None)
    else:
        inner_width, window = config.core.width or width, config.core.window or config.bptt.rollout
        settings = config.core.to_dict() | {"width": inner_width, "window": window}
        core = make_core(**shared | settings)
        if config.method == "smt":
            readout = transformer(layers=sizes.decoder_layers, causal=True)
            core = networks.TaughtCore(core, inner_width, readout, space(), rngs)
        else:
            outer_width = inner_width
    rnn = networks.RNN(task.embedding(inner_width, rngs), core, task.head(outer_width, dtype, rngs))
    if config.method == "bptt":
        return networks.Model(rnn, None)
    # The teacher's arguments are named as the fields of `config.model`.
    own = {name: x for name, x in sizes.items() if not name.startswith(("updater", "remat"))}
    teacher = Teacher(None, embedding=task.embedding, head=task.head, **own | shared)
    return networks.Model(rnn, teacher)


def _updater(
    sizes: ConfigDict, transformer: Callable[..., Transformer], dtype: Any, rngs: nnx.Rngs
) -> nnx.Module:
    """Any kind is told how many parameters the Transformer updater has, so that it can match."""
    layers, shape = sizes.updater_layers, (sizes.memory_tokens, sizes.width)
    rival = nnx.eval_shape(lambda: transformer(layers=layers, causal=False, rngs=nnx.Rngs(0)))
    settings = {"memory_shape": shape, "layers": layers, "parameters": parameters.count(rival)}
    settings |= {"transformer": transformer, "dtype": dtype, "rngs": rngs}
    updater = UPDATERS.build(sizes.updater, settings)
    m, x = (jax.ShapeDtypeStruct((3, *sides), jnp.float32) for sides in (shape, shape[1:]))
    if (found := jax.eval_shape(lambda *both: updater(*both), m, x).shape) != m.shape:
        raise InputError(
            f"The updater {sizes.updater!r} must return the memory's shape, "
            f"{list(m.shape)}, not {list(found)}."
        )
    return updater


class SMTExperiment(Experiment):
    """An RNN on a sequence task, trained by SMT and DMT or by BPTT."""

    @staticmethod
    def point_at(config: ConfigDict, data: Any) -> Any:
        if config.task.name == "series":
            sources = {"train": data} if frames.is_frame(data) else batches.by_split(data)
            if all(map(frames.is_frame, sources.values())):
                for split, x in sources.items():
                    config.task[f"{split}_path".removeprefix("train_")] = str(frames.kept(x))
                return None
        if config.task.name != "data":
            with config.unlocked():
                for name in set(config.task) - {"length", "as_given"}:
                    del config.task[name]
                own = {**config.task, "name": "data"}
                config.task.update(TASK_FIELDS["data"].model_dump() | own)
        return data

    @staticmethod
    def take_data(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> Given:
        given, was = Given(data, config.task.as_given), began.get("task", {})
        labels = config.task.labels
        if labels and list(map(str, labels)) == list(map(str, was.get("labels", ()))):
            config.task.labels = was["labels"]  # A flag gives them as text.
        config.task.update(given.measure(config.task.to_dict(), was.get("name") == "data"))
        return given

    @staticmethod
    def locate(config: ConfigDict, data_dir: Path) -> None:
        config.task.update(located(config.task.to_dict(), data_dir))

    @staticmethod
    def check_source(config: ConfigDict, trained: Mapping[str, Any], source: str) -> None:
        was, now = (x.get("task", {}).get("tokenizer", "bytes") for x in (trained, config))
        if Path(was).name != Path(now).name:
            raise InputError(f"task.tokenizer must be {was!r}, as in {source}; got {now!r}.")

    def __init__(
        self,
        config: ConfigDict,
        data_dir: Path,
        data: Any = None,
        kept: Mapping[str, str] | None = None,
    ) -> None:
        settings = {**config.task, "data_dir": data_dir}
        settings |= {name: x for name, x in {"kept": kept, "data": data}.items() if x}
        self.task = TASKS.build(config.task.name, settings)
        if not isinstance(self.task, Task):
            raise InputError(f"The task {config.task.name!r} must be built by smt.token_task.")
        super().__init__(config, lambda: build_model(config, self.task, nnx.Rngs(config.seed)))
        self.kept, self._data = self.task.kept, data
        self.held_out = functools.cache(
            lambda split: self.task.source.held_out(split, config.eval[f"{split}_sequences"])
        )
        self._batch_sums = mesh.summed(
            lambda p, batch: evaluation.batch_sums(self.model(p), batch, self.task.whole_sequences)
        )
        self._generate = jax.jit(
            lambda params, *args, **sizes: generate(self.model(params).rnn, *args, **sizes),
            static_argnames=("length", "top_k"),
        )
        self._predict = jax.jit(lambda params, inputs: self.model(params).rnn(inputs)[0])
        self._last = mesh.mapped(lambda params, inputs: self.model(params).rnn(inputs)[0][:, -1])
        self._every = mesh.mapped(lambda params, inputs: self.model(params).rnn(inputs)[0])
        self._stored = json.loads((kept or {}).get(INTERVALS_FILE, "{}"))
        self._calibration: Any = None

    @property
    def encodings(self) -> dict[str, str]:  # type: ignore[override]
        return text.encodings(self.config.task)

    @property
    def plain_task(self) -> dict[str, Any] | None:
        """For a registered task, the section with which an export opens without its code."""
        if self.config.task.name in TASK_FIELDS:
            return None
        task = {"name": "data", "length": self.config.task.length, **self.task.form}
        return task | {"answer_length": self.task.answer_length or 1}

    def phases(self) -> list[Phase]:
        return [self._phase(name) for name in self.config.phases or phase_names(self.config)]

    def starting_params(self, read: Callable[[str, Params], Params]) -> Params:
        """`teacher_from` replaces the teacher alone, so that cores can share one."""
        params = super().starting_params(read)
        if self._data and self.task.form["targets_per"] != "next" and not self.config.init_from:
            # A class's first weights follow from its place in the data, and not from its name.
            places = np.argsort(self._data.first_seen)
            heads = [name for name in params if "/head/" in name and len(places)]
            params = params | {name: params[name][..., places] for name in heads}
        if not self.config.teacher_from:
            return params
        teacher = {name: x for name, x in params.items() if name.startswith("teacher/")}
        return networks.tie_readout(params | read(self.config.teacher_from, teacher))

    def _phase(self, name: str) -> Phase:
        """The loop's form of a registered phase."""
        section, length = self.config[name], self.config.task.length
        phase = phases.PHASES.build(name, {**section, "config": self.config})
        if not isinstance(phase, phases.Phase):
            raise InputError(f"The factory of the phase {name!r} must return an smt.Phase.")
        trained, paths = (
            tuple(f"{x}/" for x in phase.trains),
            [f"{x}/" for x in self.initial_params],
        )
        for prefix in trained:
            if not any(path.startswith(prefix) for path in paths):
                modules = {"/".join(x.split("/")[:depth]) for x in paths for depth in (1, 2)}
                raise unknown_name(f"module for {name} to train", prefix[:-1], modules)
        tied = tuple(networks.TIED) if phase.ties_readout else ()
        drawn = phase.batches or Window(0, length, memories=length + 1)

        def draw(rng: np.random.Generator, batch_size: int) -> Any:
            if callable(drawn):
                return mesh.own_shard(drawn(rng, batch_size))
            at_start = rng.random(batch_size) < section.start_share
            return self.task.source.windows(rng, at_start, drawn, mesh.own_rows(batch_size))

        def selected(metrics: dict[str, Any]) -> float:
            if phase.select not in metrics:
                raise unknown_name(f"metric for {name} to select by", phase.select, metrics)
            return metrics[phase.select]

        return self.configured_phase(
            name,
            functools.partial(optimizers.OPTIMIZERS[section.optimizer], b2=0.95, eps=1e-8),
            draw=draw,
            loss=lambda params, batch, key: phase.loss(self.model(params), batch, key),
            trains=lambda path: f"{path}/".startswith(trained) and not path.startswith(tied),
            after_update=networks.tie_readout if tied else dict,
            criterion=selected if phase.select else None,
            prefetch=not (self._data and self._data.is_ordered),
        )

    def check_data(self) -> None:
        if isinstance(self.task.source, Forecaster):
            found = (f"{x} {list(self.config.task[x])}" for x in ("targets", "inputs", "time"))
            hosts.announce(f"Columns: {', '.join(found)}")
        for note in self._data.notes if self._data else ():
            hosts.announce(note)
        for split in ("valid", "test"):
            if not self.held_out(split).target_mask.any():
                raise InputError(f"The task's {split} sequences have no target to score.")

    def check_kernels(self) -> None:
        if self.config.core.name != MEMORY_CORE:  # Which calls no operator.
            rng, key = np.random.default_rng(0), jax.random.key(0)
            drawn = [(x.loss, x.draw(rng, 2 * jax.device_count())) for x in self.phases() if x.draw]
            verify_kernels(
                lambda params: [loss(params, jax.device_put(x), key) for loss, x in drawn],
                self.initial_params,
            )

    def size_fields(self, section: str = "") -> list[str]:
        model = ["model.width", "model.memory_tokens", "model.heads", "model.head_size"]
        if self.config.core.name != MEMORY_CORE:
            model += ["core.width", "core.ff_width", "core.layers"]
        if not section:
            return [*model, "model.bottleneck"]
        sizes = ("batch_size", "future", "splits", "rollout")
        own = [f"{section}.{name}" for name in sizes if name in self.config[section]]
        return [*own, "task.length", "model.context", *model]

    def programs(self) -> Iterator[programs.Program]:
        fields, size = self.size_fields("eval"), mesh.rounded_up(self.config.eval.batch_size)
        params = mesh.laid_out(self.initial_params, split=False)
        for split in self.splits:
            batch = mesh.batch_shapes(self.held_out(split), size)
            yield programs.trace("The evaluation", fields, self._batch_sums, params, batch)
        if isinstance(self.task.source, Forecaster):
            yield programs.trace("Forecasting", fields, self._last, params, batch.inputs)
        elif not self.task.form["classes"]:
            yield programs.trace("Calibrating", fields, self._every, params, batch.inputs)

        params, found = mesh.shapes_on_one_device(params), []

        def rehearse(jitted: Any, *args: Any, **options: Any) -> Any:
            found.append(programs.trace("Sampling", fields[1:], jitted, params, *args, **options))
            return np.zeros(found[-1].traced.out_info.shape, found[-1].traced.out_info.dtype)

        # The report's samples, from zeros, show which shapes they will ask for.
        generate, predict = (
            functools.partial(rehearse, x) for x in (self._generate, self._predict)
        )
        Sampler(self.task, generate, predict).for_report()
        yield from found

    def deployed(self, params: Params) -> networks.RNN:
        return self.model(params).rnn

    def report_files(self, params: Params, test_metrics: dict[str, Any]) -> dict[str, Any]:
        return {"samples.json": self.sampler(params).for_report()}

    def diagnosis(self, results: dict[str, Any]) -> tuple[list[str], dict[str, Any]]:
        return diagnosis.diagnose(results, self.config) if self.config.method == "smt" else ([], {})

    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        """Metrics on "valid" or "test". "loss" and "accuracy" are the deployed RNN's."""
        batch_size = mesh.rounded_up(self.config.eval.batch_size)
        sums_of = functools.partial(self._batch_sums, params)
        sequences = self.held_out(split)
        metrics = evaluation.evaluate(sums_of, sequences, batch_size)
        if self.task.tokens_per_byte and (ratio := self.task.tokens_per_byte(split)):
            metrics["bits_per_byte"] = metrics["loss"] / math.log(2) * ratio
        if isinstance(source := self.task.source, Forecaster):
            predict = functools.partial(self.last_step, params)
            metrics |= source.metrics(predict, split, self._valid_windows(source))
        if self._calibration:
            residuals = self._residuals(params, split)
            metrics["coverage_90"] = intervals.covered(residuals, self.half_widths(0.9))
        return metrics | self.task.yardsticks(sequences)

    def last_step(self, params: Params, inputs: np.ndarray) -> np.ndarray:
        """The deployed RNN's predictions [N, ...] after inputs [N, T, ...]."""
        return self._outputs(self._last, params, inputs)

    def _outputs(self, mapped: Any, params: Params, inputs: np.ndarray) -> np.ndarray:
        return mesh.in_batches(
            lambda rows: mapped(params, mesh.shard_batch(inputs[mesh.own_shard(rows)])),
            len(inputs),
            self.config.eval.batch_size,
        )

    def _residuals(
        self, params: Params, split: str, count: int | None = None
    ) -> Iterator[np.ndarray]:
        """Those of `intervals`, on about `count` sequences or else on those that are scored."""
        if isinstance(source := self.task.source, Forecaster):
            scored = 0 if split == "test" else self._valid_windows(source)
            sample = (scored,) if count is None else (count, True)
            yield from source.residuals(functools.partial(self.last_step, params), split, *sample)
            return
        sequences = self.held_out(split) if count is None else source.held_out(split, count)
        size = mesh.rounded_up(self.config.eval.batch_size)
        for start in range(0, len(sequences.inputs), size):
            batch = Sequences(*(x[start : start + size] for x in sequences))
            outputs = self._outputs(self._every, params, batch.inputs)[batch.target_mask]
            yield np.abs(batch.targets[batch.target_mask] - outputs[:, 0]) / outputs[:, 1]

    def _valid_windows(self, source: Forecaster) -> int:
        return -(-self.config.eval.valid_sequences // source.targets)

    def calibrate(self, params: Params, step: int) -> None:
        """Fits the intervals of real targets, unless the run has stored those of these weights."""
        if self.task.form["classes"] or self._calibration is not None:
            return
        if not self.config.eval.calibrate:
            self._calibration = intervals.GAUSSIAN
            return
        if self._stored.get("step") != step:
            blocks = self._residuals(params, "valid", _CALIBRATION_SEQUENCES)
            self._stored = {"step": step, "quantiles": intervals.calibrate(blocks)}
        self._calibration = self._stored["quantiles"]
        self.kept = {**self.kept, INTERVALS_FILE: json.dumps(self._stored)}

    def half_widths(self, coverage: float) -> Any:
        """Of each real target's interval, in deviations. They are NaN until `calibrate`."""
        return intervals.half_widths(self._calibration, coverage) if self._calibration else np.nan

    def step_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        form, (x, *others) = self.task.form, map(np.asarray, inputs)
        if others:
            raise InputError("This run's `step` takes one batch of inputs, and state= by name.")
        if form["vocabulary"]:
            check_vectors("An input", x, ())
            check_ids("An input", x, form["vocabulary"])
            return (x,)
        x = x[:, None] if x.ndim == 1 == len(form["mean"]) else x
        check_vectors("An input", x, (len(form["mean"]),))
        x = x - np.array(form["origin"]) if form.get("origin") else x
        examples.check_units([x], form, "An input")
        return (x.astype(np.float32),)

    def step_outputs(self, *outputs: Any) -> tuple[Any, ...]:
        if not (origin := self.task.form.get("target_origin")):
            return outputs
        return (np.asarray(outputs[0]) + np.outer([1, 0], origin),)

    def sampler(self, params: Params, **options: Any) -> Sampler:
        """Samples from the deployed RNN. `options` are a temperature, a top_k and a seed."""
        params = mesh.on_one_device(params)
        generate, predict = (functools.partial(x, params) for x in (self._generate, self._predict))
        return Sampler(self.task, generate, predict, widths=self.half_widths(0.9), **options)

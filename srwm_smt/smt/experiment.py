"""Joins a task and its networks for the training loop: phases, evaluation and samples."""

import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt import tasks
from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.errors import InputError, unknown_name
from srwm_smt.ops import devices
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.run_folder import INTERVALS_FILE
from srwm_smt.smt import diagnosis, evaluation, intervals, networks
from srwm_smt.smt.generation import generate
from srwm_smt.smt.model import build_model
from srwm_smt.smt.phases import MEMORY_CORE, PHASES, Phase
from srwm_smt.smt.settings import phase_names
from srwm_smt.tasks import given, trivial
from srwm_smt.tasks.kinds import Ids, Reals
from srwm_smt.tasks.task import Context, Deployed, Fresh
from srwm_smt.training import hosts, mesh, optimizers, programs
from srwm_smt.training.experiment import Experiment
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Phase as LoopPhase

_CALIBRATION_SEQUENCES = 2048


class SMTExperiment(Experiment):
    """An RNN on a sequence task, trained by SMT and DMT or by BPTT."""

    @staticmethod
    def point_at(config: ConfigDict, data: Any) -> Any:
        if paths := tasks.fields_of(config.task).in_files(data):
            config.task.update(paths)
            return None
        if config.task.name != given.NAME:
            with config.unlocked():
                for name in set(config.task) - {"length", "as_given", "most_targets"}:
                    del config.task[name]
                own = {**config.task, "name": given.NAME, "most_targets": 0}
                config.task.update(given.Data().model_dump() | own)
        return data

    @staticmethod
    def take_data(config: ConfigDict, data: Any, began: Mapping[str, Any]) -> given.Given:
        found = given.Given(data, config.task.as_given)
        config.task.update(found.measure(config.task.to_dict(), began.get("task", {})))
        return found

    @staticmethod
    def locate(config: ConfigDict, data_dir: Path, is_new: bool) -> None:
        fields = tasks.fields_of(config.task)
        config.task.update(fields.located(data_dir))
        if is_new and isinstance(fields, Fresh) and "most_targets" in config.task:
            config.task.update(fields.counted(data_dir))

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
        self._fields = tasks.fields_of(config.task)
        self.task = self._fields.build(Context(data_dir, data, kept))
        super().__init__(config, lambda: build_model(config, self.task, nnx.Rngs(config.seed)))
        self.kept = self.task.kept
        self._batch_sums = mesh.summed(lambda p, batch: self._sums(self.model(p), batch))
        self._rnn_sums = mesh.summed(
            lambda p, batch: self._sums(networks.Model(self.model(p).rnn, None), batch)
        )
        self._generate = jax.jit(
            lambda params, *args, **sizes: generate(self.model(params).rnn, *args, **sizes),
            static_argnames=("length", "top_k"),
        )
        self._predict = jax.jit(lambda params, inputs: self.model(params).rnn(inputs)[0])
        self._every = mesh.mapped(lambda params, inputs: self.model(params).rnn(inputs)[0])
        self._stored = json.loads((kept or {}).get(INTERVALS_FILE, "{}"))
        self._calibration: Any = None

    @property
    def encodings(self) -> dict[str, str]:  # type: ignore[override]
        return self._fields.encodings()

    @property
    def plain_task(self) -> dict[str, Any] | None:
        """For a registered task, the section with which an export opens without its code."""
        if not isinstance(self._fields, tasks.Registered):
            return None
        task = self.task
        assert isinstance(task.inputs, Ids)
        ids = dict.fromkeys(("vocabulary", "classes"), task.inputs.count)
        answers = {"targets_per": task.targets_per, "answer_length": task.answer_length or 1}
        return {"name": given.NAME, "length": self.config.task.length, **ids, **answers}

    def held_out(self, split: str) -> Sequences:
        """The sequences of "valid" or "test" that are scored."""
        return self.task.held_out(split, self.config.eval[f"{split}_sequences"])

    def _sums(self, model: networks.Model, batch: Sequences) -> evaluation.Sums:
        most = max(self.held_out(split).target_mask.sum(1).max() for split in self.splits)
        return evaluation.batch_sums(model, batch, self.task.whole_sequences, int(most))

    @property
    def _phase_names(self) -> list[str]:
        return list(self.config.phases or phase_names(self.config))

    @property
    def _outgrows_teacher(self) -> bool:
        """Whether BPTT follows a teacher, whose metrics its validations then leave out."""
        return self.config.method == "smt" and "bptt" in self._phase_names

    def phases(self) -> list[LoopPhase]:
        found, selected_by = [], None
        for name in self._phase_names:
            phase = PHASES.build(name, {**self.config[name], "config": self.config})
            if not isinstance(phase, Phase):
                raise InputError(f"The factory of the phase {name!r} must return an smt.Phase.")
            is_comparable = phase.select is not None and phase.select == selected_by
            found.append(self._phase(name, phase, self.config.eval.across_phases and is_comparable))
            selected_by = phase.select if self.config[name].steps else selected_by
        return found

    def starting_params(self, read: Callable[[str, Params], Params]) -> Params:
        """`teacher_from` replaces the teacher alone, so that cores can share one."""
        params = super().starting_params(read)
        if self.task.class_order and not self.config.init_from:
            # A class's first weights follow from its place in the data, and not from its name.
            places = np.argsort(self.task.class_order)
            params = params | {k: x[..., places] for k, x in params.items() if "/head/" in k}
        is_new = isinstance(self.task.inputs, Ids) and not self.config.init_from
        if is_new and self.config.model.standardize_ids:
            params = networks.standardize_ids(params, self.held_out("valid"))
        if not self.config.teacher_from:
            return params
        teacher = {name: x for name, x in params.items() if name.startswith("teacher/")}
        return networks.tie_readout(params | read(self.config.teacher_from, teacher))

    def _phase(self, name: str, phase: Phase, competes: bool) -> LoopPhase:
        """The loop's form of a registered phase."""
        section, length = self.config[name], self.config.task.length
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

        def is_done(metrics: dict[str, Any]) -> bool:
            errors = (error(metrics) for error in (trivial.share_left, phase.error) if error)
            return bool(section.enough) and min(errors) < section.enough

        alone = functools.partial(self._evaluate, self._rnn_sums, split="valid")
        return self.configured_phase(
            name,
            functools.partial(optimizers.OPTIMIZERS[section.optimizer], b2=0.95, eps=1e-8),
            draw=draw,
            loss=lambda params, batch, key: phase.loss(self.model(params), batch, key),
            trains=lambda path: f"{path}/".startswith(trained) and not path.startswith(tied),
            after_update=networks.tie_readout if tied else dict,
            criterion=selected if phase.select else None,
            competes=competes,
            is_done=is_done,
            validate=alone if name == "bptt" and self._outgrows_teacher else None,
            prefetch=not self.task.is_ordered,
        )

    def check_data(self) -> None:
        for note in self.task.notes:
            hosts.announce(note)
        for split in ("valid", "test"):
            if not self.held_out(split).target_mask.any():
                raise InputError(f"The task's {split} sequences have no target to score.")

    def check_kernels(self) -> None:
        may_fuse = self.config.dtype == "bfloat16" and devices.target_platform() == "cuda"
        if may_fuse or self.config.core.name != MEMORY_CORE:  # Which calls no operator.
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
            if split == "valid" and self._outgrows_teacher:
                yield programs.trace("The evaluation", fields, self._rnn_sums, params, batch)
        if isinstance(self.task.targets, Reals):
            yield programs.trace("Predicting", fields, self._every, params, batch.inputs)

        params, found = mesh.shapes_on_one_device(params), []

        def rehearse(jitted: Any, *args: Any, **options: Any) -> Any:
            found.append(programs.trace("Sampling", fields[1:], jitted, params, *args, **options))
            return np.zeros(found[-1].traced.out_info.shape, found[-1].traced.out_info.dtype)

        # The report's samples, from zeros, show which shapes they will ask for.
        self.task.for_report(self._on_arrays(rehearse))
        yield from found

    def deployed(self, params: Params) -> networks.RNN:
        return self.model(params).rnn

    def report_files(self, params: Params, test_metrics: dict[str, Any]) -> dict[str, Any]:
        return {"samples.json": self.task.for_report(self.on_arrays(params))}

    def diagnosis(
        self, results: dict[str, Any], validations: Mapping[str, Mapping[str, float]]
    ) -> diagnosis.Diagnosis:
        return diagnosis.diagnose(results, validations, self.config)

    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        """Metrics on "valid" or "test". "loss" and "accuracy" are the deployed RNN's."""
        return self._evaluate(self._batch_sums, params, split)

    def _evaluate(self, sums: Callable[..., Any], params: Params, split: str) -> dict[str, Any]:
        batch_size, sequences = mesh.rounded_up(self.config.eval.batch_size), self.held_out(split)
        metrics = evaluation.evaluate(functools.partial(sums, params), sequences, batch_size)
        is_next, is_whole = self.task.targets_per == "next", self.task.whole_sequences
        metrics |= trivial.scores(sequences, is_next=is_next, whole_sequences=is_whole)
        model, count = self._on_every_device(params), self.config.eval[f"{split}_sequences"]
        metrics |= self.task.metrics(model, split, count, metrics["loss"])
        if self._calibration:
            residuals = self.task.residuals(model, split, count)
            metrics["coverage_90"] = intervals.covered(residuals, model.widths)
        return metrics

    def calibrate(self, params: Params, step: int) -> None:
        """Fits the intervals of real targets, unless the run has stored those of these weights."""
        if isinstance(self.task.targets, Ids) or self._calibration is not None:
            return
        if not self.config.eval.calibrate:
            self._calibration = intervals.GAUSSIAN
            return
        if self._stored.get("step") != step:
            model = self._on_every_device(params)
            blocks = self.task.residuals(model, "valid", _CALIBRATION_SEQUENCES, to_calibrate=True)
            self._stored = {"step": step, "quantiles": intervals.calibrate(blocks)}
        self._calibration = self._stored["quantiles"]
        self.kept = {**self.kept, INTERVALS_FILE: json.dumps(self._stored)}

    def step_inputs(self, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) > 1:
            raise InputError("This run's `step` takes one batch of inputs, and state= by name.")
        return (self.task.inputs.step(np.asarray(inputs[0])),)

    def step_outputs(self, *outputs: Any) -> tuple[Any, ...]:
        if isinstance(kind := self.task.targets, Ids) or not kind.origin:
            return outputs
        return (np.asarray(outputs[0]) + np.outer([1, 0], kind.origin),)

    def on_arrays(self, params: Params, coverage: float = 0.9, **sampling: Any) -> Deployed:
        """The RNN as its task uses it. `sampling` has a temperature, a top_k and a seed."""
        if not 0 < coverage < 1:
            raise InputError(f"coverage must lie between 0 and 1, got {coverage}.")
        params = mesh.on_one_device(params)
        model = self._on_arrays(lambda jitted, *args, **options: jitted(params, *args, **options))
        generate = functools.partial(model.generate, **sampling)
        return model._replace(generate=generate, widths=self._half_widths(coverage))

    def _on_arrays(self, call: Callable[..., Any]) -> Deployed:
        """`call(jitted, ...)` runs a function of the parameters."""

        def predict(x: np.ndarray) -> np.ndarray:
            size = min(self.config.eval.batch_size, len(x))
            return mesh.in_batches(lambda rows: call(self._predict, x[rows]), len(x), size)

        def generate(
            prompts: np.ndarray, length: int, temperature: float = 1, seed: int = 0, **options: Any
        ) -> np.ndarray:
            arguments = prompts, jax.random.key(seed), float(temperature)
            options = {"length": length, "top_k": 0} | options
            return np.asarray(call(self._generate, *arguments, **options))

        return Deployed(predict, generate, self._half_widths(0.9))

    def _on_every_device(self, params: Params) -> Deployed:
        """For evaluation, which every host runs, and which does not sample."""

        def predict(x: np.ndarray) -> np.ndarray:
            return mesh.in_batches(
                lambda rows: self._every(params, mesh.shard_batch(x[mesh.own_shard(rows)])),
                len(x),
                self.config.eval.batch_size,
            )

        return Deployed(predict, None, self._half_widths(0.9))

    def _half_widths(self, coverage: float) -> Any:
        """Of each real target's interval, in deviations. They are NaN until `calibrate`."""
        return intervals.half_widths(self._calibration, coverage) if self._calibration else np.nan

"""From a config to a model, its phases of training, its evaluation and its samples."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt import nn
from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.errors import InputError
from srwm_smt.nn.cores import make_core
from srwm_smt.nn.transformer import Transformer
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.smt import core_objectives, evaluation, networks, objectives
from srwm_smt.smt.generation import generate
from srwm_smt.smt.samples import Sampler
from srwm_smt.smt.settings import MEMORY_CORE, phase_names
from srwm_smt.smt.task import Task
from srwm_smt.smt.tasks import TASKS
from srwm_smt.smt.updaters import UPDATERS
from srwm_smt.training import memory, mesh, optimizers, parameters, programs
from srwm_smt.training.experiment import Experiment, configured_phase
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import Phase

# The RNN's parameters that are copies of the teacher's until DMT trains them.
_TIED = {
    "rnn/core/readout/": "teacher/decoder/",
    "rnn/core/space/": "teacher/space/",
    "rnn/head/": "teacher/head/",
}
_ADAM = functools.partial(optimizers.adamw, b2=0.95, eps=1e-8)


def build_model(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> networks.Model:
    """The RNN, and for SMT its teacher, with new parameters."""
    sizes, dtype = config.model, jnp.dtype(config.dtype)
    width, memory_shape = sizes.width, (sizes.memory_tokens, sizes.width)
    shared = {"fused_attention": sizes.fused_attention, "dtype": dtype, "rngs": rngs}
    transformer = functools.partial(
        Transformer, width, heads=sizes.heads, head_size=sizes.head_size, **shared
    )
    space = functools.partial(networks.MemorySpace, memory_shape, sizes.bottleneck, rngs)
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
    teacher = networks.Teacher(
        task.embedding(width, rngs),
        transformer(layers=sizes.encoder_layers, causal=False),
        transformer(layers=sizes.decoder_layers, causal=True),
        task.head(width, dtype, rngs),
        space(),
        rngs,
        context=sizes.context,
        one_pass=sizes.encoder == "one_pass",
    )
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


def _is_teachers(name: str) -> bool:
    return name.startswith("teacher/")


def tie_readout(params: Params) -> Params:
    """Makes the readout a copy of the decoder."""
    return params | {
        name: params[source + name.removeprefix(prefix)]
        for prefix, source in _TIED.items()
        for name in params
        if name.startswith(prefix)
    }


class SMTExperiment(Experiment):
    """An RNN on a sequence task, trained by SMT and DMT or by BPTT."""

    def __init__(self, config: ConfigDict, data_dir: Path) -> None:
        self.config = config
        self._taught = config.method == "smt" and config.core.name != MEMORY_CORE
        self.task = TASKS.build(config.task.name, {**config.task, "data_dir": data_dir})
        if not isinstance(self.task, Task):
            raise InputError(f"The task {config.task.name!r} must be built by smt.token_task.")
        model = memory.built(
            lambda: build_model(config, self.task, nnx.Rngs(config.seed)),
            config,
            self.size_fields(),
        )
        self.initial_params, self.model = parameters.split(model)
        self.held_out = functools.cache(self._held_out)
        self._batch_sums = mesh.summed(
            lambda params, batch: evaluation.batch_sums(self.model(params), batch)
        )
        self._generate = jax.jit(
            lambda params, *args, **sizes: generate(self.model(params).rnn, *args, **sizes),
            static_argnames=("length", "top_k"),
        )
        self._predict = jax.jit(lambda params, inputs: self.model(params).rnn(inputs)[0])

    def phases(self) -> list[Phase]:
        build: dict[str, Callable[[], Phase]] = {
            "pretrain": lambda: self._smt_phase("pretrain"),
            "smt": lambda: self._smt_phase("smt"),
            "dmt": self._taught_phase if self._taught else self._dmt_phase,
            "bptt": self._bptt_phase,
        }
        return [build[name]() for name in phase_names(self.config)]

    def starting_params(self, read: Callable[[str, Params], Params]) -> Params:
        """`teacher_from` replaces the teacher alone, so that cores can share one."""
        params = super().starting_params(read)
        if not self.config.teacher_from:
            return params
        teacher = {name: x for name, x in params.items() if _is_teachers(name)}
        return tie_readout(params | read(self.config.teacher_from, teacher))

    def _lead_in(self, section: ConfigDict) -> int:
        """The inputs of a window up to x_0. A one-pass teacher need not read a padded context."""
        model = self.config.model
        return 1 if model.encoder == "one_pass" and section.start_share == 1 else model.context

    def _smt_phase(self, name: str) -> Phase:
        """With the windows and the optimiser of the section `name`, and the loss of "smt"."""
        smt, section = self.config.smt, self.config[name]
        context, splits = self._lead_in(section), section.splits or self.config.task.length + 1
        loss = functools.partial(
            objectives.smt_loss,
            context=context,
            future=section.future,
            splits=splits,
            dynamics_weight=smt.dynamics_weight,
            uniformity_weight=smt.uniformity_weight,
            detach=smt.detach,
            noise=smt.memory_noise,
        )
        return self._phase(
            name,
            objectives.smt_window(context, section.future, splits),
            section.start_share,
            loss,
            trains=_is_teachers if self._taught else lambda x: not x.startswith(tuple(_TIED)),
            after_update=tie_readout,
            badness=lambda figures: figures["teacher_loss" if self._taught else "loss"],
        )

    def _dmt_phase(self) -> Phase:
        dmt, context = self.config.dmt, self._lead_in(self.config.dmt)
        loss = functools.partial(
            objectives.dmt_loss,
            context=context,
            label_every=dmt.label_every,
            truncate=dmt.truncate or None,
            dynamics_weight=dmt.dynamics_weight,
        )
        return self._phase(
            "dmt",
            objectives.rollout_window(context, dmt.rollout),
            dmt.start_share,
            lambda model, batch, key: loss(model, batch),
            trains=lambda name: not _is_teachers(name),
        )

    def _taught_phase(self) -> Phase:
        dmt = self.config.dmt
        loss = functools.partial(
            core_objectives.taught_loss,
            truncate=dmt.truncate or None,
            dynamics_weight=dmt.dynamics_weight,
        )
        window = Window(0, dmt.rollout - 1, memories=dmt.rollout)
        return self._phase(
            "dmt", window, dmt.start_share, loss, trains=lambda name: not _is_teachers(name)
        )

    def _bptt_phase(self) -> Phase:
        bptt = self.config.bptt
        loss = functools.partial(core_objectives.bptt_loss, truncate=bptt.truncate or None)
        return self._phase(
            "bptt",
            Window(0, bptt.rollout, memories=bptt.rollout + 1),
            bptt.start_share,
            lambda model, batch, key: loss(model.rnn, batch, key),
        )

    def _phase(
        self, name: str, window: Window, start_share: float, loss: Callable[..., Any], **rest: Any
    ) -> Phase:
        def draw(rng: np.random.Generator, batch_size: int) -> Sequences:
            at_start = rng.random(batch_size) < start_share
            return self.task.source.windows(rng, at_start, window, mesh.own_rows(batch_size))

        def loss_of(params: Params, batch: Sequences, key: jax.Array) -> Any:
            return loss(self.model(params), batch, key)

        return configured_phase(self.config, name, _ADAM, draw=draw, loss=loss_of, **rest)

    def check_data(self) -> None:
        for split in ("valid", "test"):
            if not self.held_out(split).target_mask.any():
                raise InputError(f"The task's {split} sequences have no target to score.")

    def check_kernels(self) -> None:
        if self.config.core.name != MEMORY_CORE:  # Which calls no operator.
            phase = self.phases()[-1]
            assert phase.draw is not None
            batch = phase.draw(np.random.default_rng(0), 2 * jax.device_count())
            verify_kernels(phase.loss, self.initial_params, batch, jax.random.key(0))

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

    def report_files(self, params: Params, test_figures: dict[str, Any]) -> dict[str, Any]:
        return {"samples.json": self.sampler(params).for_report()}

    def _held_out(self, split: str) -> Sequences:
        """The sequences of "valid" or "test"."""
        return self.task.source.held_out(split, self.config.eval[f"{split}_sequences"])

    def evaluate(self, params: Params, split: str) -> dict[str, Any]:
        """Figures on "valid" or "test". "loss" and "accuracy" are the deployed RNN's."""
        batch_size = mesh.rounded_up(self.config.eval.batch_size)
        sums_of = functools.partial(self._batch_sums, params)
        sequences = self.held_out(split)
        return evaluation.evaluate(sums_of, sequences, batch_size) | self.task.yardsticks(sequences)

    def sampler(self, params: Params, **options: Any) -> Sampler:
        """Samples from the deployed RNN. `options` are a temperature, a top_k and a seed."""
        params = mesh.on_one_device(params)
        generate, predict = (functools.partial(x, params) for x in (self._generate, self._predict))
        return Sampler(self.task, generate, predict, **options)

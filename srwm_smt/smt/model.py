"""Builds the networks that a config names, for a task."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from ml_collections import ConfigDict

from srwm_smt import nn
from srwm_smt.errors import InputError
from srwm_smt.nn.cores import make_core
from srwm_smt.nn.transformer import Transformer
from srwm_smt.smt import heads, networks
from srwm_smt.smt.phases import MEMORY_CORE
from srwm_smt.smt.teacher import MemorySpace, Teacher
from srwm_smt.smt.updaters import UPDATERS
from srwm_smt.tasks.task import Task
from srwm_smt.training import parameters


def build_model(config: ConfigDict, task: Task, rngs: nnx.Rngs) -> networks.Model:
    """The RNN, and for SMT its teacher, with new parameters."""
    sizes, dtype = config.model, jnp.dtype(config.dtype)
    width, memory_shape = sizes.width, (sizes.memory_tokens, sizes.width)
    shared = {"fused_attention": sizes.fused_attention, "dtype": dtype, "rngs": rngs}
    block = {name: sizes[name] for name in ("heads", "head_size", "ff_width")}
    transformer = functools.partial(Transformer, width, **block | shared)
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
    embedding = functools.partial(heads.embedding_of, task.inputs)
    head = functools.partial(heads.head_of, task.targets)
    rnn = networks.RNN(embedding(inner_width, rngs), core, head(outer_width, dtype, rngs))
    if config.method == "bptt":
        return networks.Model(rnn, None)
    # The teacher's arguments are named as the fields of `config.model`.
    taken = inspect.signature(Teacher.__init__).parameters
    own = {name: x for name, x in sizes.items() if name in taken}
    teacher = Teacher(None, embedding=embedding, head=head, **own | shared)
    return networks.Model(rnn, teacher)


def _updater(
    sizes: ConfigDict, transformer: Callable[..., Transformer], dtype: Any, rngs: nnx.Rngs
) -> nnx.Module:
    """Any kind is told how many parameters the Transformer updater has, so that it can match."""
    layers, shape = sizes.updater_layers, (sizes.memory_tokens, sizes.width)
    rival = nnx.eval_shape(lambda: transformer(layers=layers, causal=False, rngs=nnx.Rngs(0)))
    settings = {"memory_shape": shape, "layers": layers, "parameters": parameters.count(rival)}
    settings |= {"hidden": sizes.ff_width or 4 * sizes.width, "context": sizes.context}
    settings |= {"transformer": transformer, "dtype": dtype, "rngs": rngs}
    updater = UPDATERS.build(sizes.updater, settings)
    m, x = (jax.ShapeDtypeStruct((3, *sides), jnp.float32) for sides in (shape, shape[1:]))
    if (found := jax.eval_shape(lambda *both: updater(*both), m, x).shape) != m.shape:
        raise InputError(
            f"The updater {sizes.updater!r} must return the memory's shape, "
            f"{list(m.shape)}, not {list(found)}."
        )
    return updater

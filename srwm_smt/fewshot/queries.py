"""Many queries, each of which follows one state of a core as if it were the only one."""

from typing import Any

import jax

from srwm_smt.nn import SRWM, Core
from srwm_smt.nn.basic import split_key


def each_alone(core: Core, inputs: jax.Array, state: Any, key: jax.Array | None) -> jax.Array:
    """The output of one step from `state` for each of `inputs` [B, Q, ·]: [B, Q, D]."""
    # An SRWM reads before it writes, so it needs no copies. A subclass may compute anything.
    if type(core) is SRWM and not any(mixer.convolution for mixer in core.mixers):
        h, keys = inputs, split_key(key, 2 * len(state))
        for i, offset in enumerate(state):
            h = core.feedforwards[i](core.mixers[i].read(h, offset, keys[2 * i]), keys[2 * i + 1])
        return h
    copies = jax.tree.map(lambda x: x.repeat(inputs.shape[1], axis=0), state)
    outputs, _ = core(inputs.reshape(-1, 1, inputs.shape[-1]), copies, key=key)
    return outputs.reshape(*inputs.shape[:2], -1)

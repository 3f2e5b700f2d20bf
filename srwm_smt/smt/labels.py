"""The teacher's memories along a batch of sequences."""

import jax
import jax.numpy as jnp
import numpy as np

from srwm_smt.data.sequences import Sequences
from srwm_smt.smt.networks import Teacher

# The windowed encoder runs once for each position. This many at a time bounds its memory.
_POSITIONS_AT_ONCE = 8


def teacher_memories(
    teacher: Teacher, batch: Sequences, times: np.ndarray, context: int
) -> jax.Array:
    """m_t for each t in `times` [N], as [B, N, K, D]. x_0 is the last of `context` inputs."""
    if teacher.one_pass:
        return teacher.encode_prefixes(batch.inputs, batch.input_mask, context - 1 + times)
    contexts = batch.take(times[:, None] + np.arange(context))
    return teacher.encode(contexts.inputs, contexts.input_mask)


def every_teacher_memory(teacher: Teacher, batch: Sequences) -> jax.Array:
    """m_t at every position of sequences that nothing precedes, [B, T, K, D]."""
    times = np.arange(batch.input_mask.shape[1])
    if teacher.one_pass:
        return teacher.encode_prefixes(batch.inputs, batch.input_mask, times)

    def encode(t: jax.Array) -> jax.Array:
        positions = t + np.arange(1 - teacher.context, 1)
        window = batch.take(jnp.maximum(positions, 0))
        return teacher.encode(window.inputs, window.input_mask & (positions >= 0))

    return jax.lax.map(encode, times, batch_size=_POSITIONS_AT_ONCE).swapaxes(0, 1)

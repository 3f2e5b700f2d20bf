"""One step of the SRWM and its transpose, inside a kernel; ../steps.py has the equations.

A step leaves a tape of vectors. From that, `written` gives the key and values of its rank-one
write, which is all that is needed to undo the step or to repeat it. Padding holds zeros throughout.
The scalar `is_unit` is 1 for a unit head and 0 for a softmax head, or None if all are the latter.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.bound import Bound
from srwm_smt.ops.pallas.layout import Layout, Matrix
from srwm_smt.ops.steps import BLOCKS, UNIT_EPSILON

Vectors = tuple[jax.Array, ...]


class Tape(NamedTuple):
    keys: Vectors
    """φ(q) and φ(k)."""
    values: Vectors
    """σ(b), and each block's error."""
    scalars: tuple[Any, Any]
    """What scales q and k to unit length, or None."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """The four-gate SRWM."""

    layout: Layout
    d: int
    writes: str
    bound: Bound | None

    def step(self, w: Matrix, x: jax.Array, is_unit: Any) -> tuple[Matrix, jax.Array, Tape]:
        """Returns the new matrix, y and the tape."""
        layout = self.layout
        y, q, k, b = (layout.read(x, block) for block in w)
        (q, q_scale), (k, k_scale) = self._features(q, is_unit), self._features(k, is_unit)
        gates = 1 / (1 + jnp.exp(-b))
        for s, block in enumerate(BLOCKS):
            if block not in self.writes:
                gates = jnp.where(layout.values.positions(gates) == s, 0.0, gates)
        errors = (layout.read(q - k, block) for block in w)
        tape = Tape((q, k), (gates, *errors), (q_scale, k_scale))
        return layout.write_all(*self.written(tape), w), y, tape

    def written(self, tape: Tape) -> tuple[jax.Array, Vectors]:
        """The key and each block's value."""
        (_, k), (gates, *errors), _ = tape
        return k, self._gated(gates, tuple(errors))

    def transpose(
        self, w: Matrix, g: Matrix, x: jax.Array, tape: Tape, d_y: jax.Array, is_unit: Any
    ) -> tuple[Matrix, jax.Array]:
        """From the new matrix's cotangent g to the old one's, and x's. `w` is the old matrix."""
        (q, k), (gates, *errors), (q_scale, k_scale) = tape
        layout, values = self.layout, self.layout.values
        d_values = tuple(layout.read(k, block) for block in g)
        d_errors = self._gated(gates, d_values)
        d_q = layout.read_transposed(d_errors, w)
        d_k = layout.read_transposed(self.written(tape)[1], g) - d_q
        d_gates = gates
        for s, (d_value, error) in enumerate(zip(d_values, errors, strict=True)):
            d_gate = values.spread(values.total(d_value * error), gates)
            d_gates = jnp.where(values.positions(gates) == s, d_gate, d_gates)
        d_b = jnp.where(values.positions(gates) < len(BLOCKS), d_gates * gates * (1 - gates), 0.0)
        d_q = self._features_transpose(q, d_q, q_scale, is_unit)
        d_outputs = d_y, d_q, self._features_transpose(k, d_k, k_scale, is_unit), d_b
        g = layout.write_all(x, d_outputs, layout.write_all(q - k, d_errors, g))
        return g, layout.read_transposed(d_outputs, w)

    def _features(self, value: jax.Array, is_unit: Any) -> tuple[jax.Array, Any]:
        """φ, a key, and its scalar for the tape."""
        z, keys = self.layout.as_key(value), self.layout.keys
        logits = (
            jnp.where(keys.positions(z) < self.d, z, -jnp.inf) if z.shape[keys.axis] > self.d else z
        )
        powers = jnp.exp(logits - keys.spread(keys.largest(logits), z))
        share = 1 / keys.total(powers)
        if is_unit is None:
            return powers * keys.spread(share, z), None
        scale = is_unit * jax.lax.rsqrt(keys.total(z * z) + UNIT_EPSILON)
        return powers * keys.spread((1 - is_unit) * share, z) + z * keys.spread(scale, z), scale

    def _features_transpose(
        self, p: jax.Array, d_p: jax.Array, scale: Any, is_unit: Any
    ) -> jax.Array:
        """A value. A softmax head's `scale` is 0."""
        keys = self.layout.keys
        along = keys.spread(keys.total(p * d_p), p)
        d_z = p * (d_p - along)
        if is_unit is not None:
            d_z = keys.spread(1 - is_unit, p) * d_z + keys.spread(scale, p) * (d_p - along * p)
        return self.layout.as_value(d_z)

    def _gated(self, gates: jax.Array, vectors: Vectors) -> Vectors:
        """Each block's value times that block's gate."""
        values = self.layout.values
        position = values.positions(gates)
        return tuple(
            values.spread(values.total(jnp.where(position == s, gates, 0.0)), vector) * vector
            for s, vector in enumerate(vectors)
        )

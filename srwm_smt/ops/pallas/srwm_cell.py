"""One step of the SRWM and its transpose, inside a kernel; ../steps.py has the equations.

A step leaves a tape of vectors. From that, `written` gives the key and values of its rank-one
write, which is all that is needed to undo the step or to repeat it. Padding holds zeros throughout.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.bound import Bound
from srwm_smt.ops.pallas.layout import Layout, Matrix
from srwm_smt.ops.steps import BLOCKS

Vectors = tuple[jax.Array, ...]


class Tape(NamedTuple):
    keys: Vectors
    """softmax(q) and softmax(k)."""
    values: Vectors
    """σ(b), and each block's error."""


@dataclasses.dataclass(frozen=True)
class Cell:
    """The four-gate SRWM."""

    layout: Layout
    d: int
    writes: str
    bound: Bound | None

    def step(self, w: Matrix, x: jax.Array) -> tuple[Matrix, jax.Array, Tape]:
        """Returns the new matrix, y and the tape."""
        layout = self.layout
        y, q, k, b = (layout.read(x, block) for block in w)
        q, k, gates = self._softmax(q), self._softmax(k), 1 / (1 + jnp.exp(-b))
        for s, block in enumerate(BLOCKS):
            if block not in self.writes:
                gates = jnp.where(layout.values.positions(gates) == s, 0.0, gates)
        tape = Tape((q, k), (gates, *(layout.read(q - k, block) for block in w)))
        return layout.write_all(*self.written(tape), w), y, tape

    def written(self, tape: Tape) -> tuple[jax.Array, Vectors]:
        """The key and each block's value."""
        (_, k), (gates, *errors) = tape
        return k, self._gated(gates, tuple(errors))

    def transpose(
        self, w: Matrix, g: Matrix, x: jax.Array, tape: Tape, d_y: jax.Array
    ) -> tuple[Matrix, jax.Array]:
        """From the new matrix's cotangent g to the old one's, and x's. `w` is the old matrix."""
        ((q, k), (gates, *errors)), layout, values = tape, self.layout, self.layout.values
        d_values = tuple(layout.read(k, block) for block in g)
        d_errors = self._gated(gates, d_values)
        d_q = layout.read_transposed(d_errors, w)
        d_k = layout.read_transposed(self.written(tape)[1], g) - d_q
        d_gates = gates
        for s, (d_value, error) in enumerate(zip(d_values, errors, strict=True)):
            d_gate = values.spread(values.total(d_value * error), gates)
            d_gates = jnp.where(values.positions(gates) == s, d_gate, d_gates)
        d_b = jnp.where(values.positions(gates) < len(BLOCKS), d_gates * gates * (1 - gates), 0.0)
        d_outputs = d_y, self._softmax_transpose(q, d_q), self._softmax_transpose(k, d_k), d_b
        g = layout.write_all(x, d_outputs, layout.write_all(q - k, d_errors, g))
        return g, layout.read_transposed(d_outputs, w)

    def _softmax(self, value: jax.Array) -> jax.Array:
        """A key."""
        z, keys = self.layout.as_key(value), self.layout.keys
        if z.shape[keys.axis] > self.d:
            z = jnp.where(keys.positions(z) < self.d, z, -jnp.inf)
        z = jnp.exp(z - keys.spread(keys.largest(z), z))
        return z * keys.spread(1 / keys.total(z), z)

    def _softmax_transpose(self, p: jax.Array, d_p: jax.Array) -> jax.Array:
        """A value."""
        keys = self.layout.keys
        return self.layout.as_value(p * (d_p - keys.spread(keys.total(p * d_p), p)))

    def _gated(self, gates: jax.Array, vectors: Vectors) -> Vectors:
        """Each block's value times that block's gate."""
        values = self.layout.values
        position = values.positions(gates)
        return tuple(
            values.spread(values.total(jnp.where(position == s, gates, 0.0)), vector) * vector
            for s, vector in enumerate(vectors)
        )

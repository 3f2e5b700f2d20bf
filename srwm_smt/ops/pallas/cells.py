"""One step of each recurrence and its transpose, inside a kernel; ../steps.py has the equations.

A step leaves a tape of vectors. From that and its inputs, `written` gives the key and values of
its rank-one write, which is all that is needed to undo the step or to repeat it. `transpose`
turns g from the cotangent of the new matrix into that of the old. Padding holds zeros throughout.
"""

import dataclasses

import jax
import jax.numpy as jnp

from srwm_smt.ops.pallas.bound import Bound
from srwm_smt.ops.pallas.layout import Layout, Matrix
from srwm_smt.ops.steps import BLOCKS

Vectors = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class SrwmCell:
    """The four-gate SRWM. Inputs: x. Tape: softmax(q), softmax(k), σ(b), and each block's error."""

    layout: Layout
    d: int
    writes: str
    bound: Bound | None

    name = "srwm"

    def step(self, w: Matrix, inputs: Vectors) -> tuple[Matrix, jax.Array, Vectors]:
        """Returns the new matrix, y and the tape."""
        (x,), layout = inputs, self.layout
        y, q, k, b = (layout.read(x, block) for block in w)
        q, k, gates = self._softmax(q), self._softmax(k), 1 / (1 + jnp.exp(-b))
        for s, block in enumerate(BLOCKS):
            if block not in self.writes:
                gates = jnp.where(layout.positions(gates) == s, 0, gates)
        tape = (q, k, gates, *(layout.read(q - k, block) for block in w))
        return layout.write(w, *self.written(inputs, tape)), y, tape

    def written(self, inputs: Vectors, tape: Vectors) -> tuple[jax.Array, Vectors]:
        """The key [d] and each block's value [n]."""
        _, k, gates, *errors = tape
        return k, self._gated(gates, tuple(errors))

    def transpose(
        self, w: Matrix, g: Matrix, inputs: Vectors, tape: Vectors, d_y: jax.Array
    ) -> tuple[Matrix, Vectors]:
        """Returns the old g and the inputs' cotangents. `w` is the matrix before the step."""
        (x,), (q, k, gates, *errors), layout = inputs, tape, self.layout
        d_values = tuple(layout.read(k, block) for block in g)
        d_errors = self._gated(gates, d_values)
        d_q = layout.read_transposed(d_errors, w)
        d_k = layout.read_transposed(self.written(inputs, tape)[1], g) - d_q
        d_gates = jnp.zeros_like(gates)
        for s, (d_value, error) in enumerate(zip(d_values, errors, strict=True)):
            d_gate = layout.total(d_value * error)
            d_gates = jnp.where(layout.positions(gates) == s, d_gate, d_gates)
        d_outputs = (
            d_y,
            q * (d_q - layout.total(q * d_q)),
            k * (d_k - layout.total(k * d_k)),
            d_gates * gates * (1 - gates),
        )
        g = layout.write(layout.write(g, q - k, d_errors), x, d_outputs)
        return g, (layout.read_transposed(d_outputs, w),)

    def _softmax(self, z: jax.Array) -> jax.Array:
        layout = self.layout
        if z.shape[layout.axis] > self.d:
            z = jnp.where(layout.positions(z) < self.d, z, -jnp.inf)
        z = jnp.exp(z - z.max(layout.axis, keepdims=True))
        return z / layout.total(z)

    def _gated(self, gates: jax.Array, vectors: Vectors) -> Vectors:
        """Each block's vector times that block's gate."""
        position = self.layout.positions(gates)
        return tuple(
            self.layout.total(jnp.where(position == s, gates, 0)) * vector
            for s, vector in enumerate(vectors)
        )


@dataclasses.dataclass(frozen=True)
class DeltaRuleCell:
    """The delta rule, whose matrix is one block. Inputs: q, k, v, β. Tape: v − kF."""

    layout: Layout

    name = "delta_rule"
    bound = None

    def step(self, f: Matrix, inputs: Vectors) -> tuple[Matrix, jax.Array, Vectors]:
        """Returns the new matrix, y and the tape."""
        q, k, v, _ = inputs
        tape = (v - self.layout.read(k, f[0]),)
        f = self.layout.write(f, *self.written(inputs, tape))
        return f, self.layout.read(q, f[0]), tape

    def written(self, inputs: Vectors, tape: Vectors) -> tuple[jax.Array, Vectors]:
        """The key [d_k] and the value [d_v]."""
        (_, k, _, beta), (error,) = inputs, tape
        return k, (beta * error,)

    def transpose(
        self, f: Matrix, g: Matrix, inputs: Vectors, tape: Vectors, d_y: jax.Array
    ) -> tuple[Matrix, Vectors]:
        """Returns the old g and the inputs' cotangents. `f` is the matrix before the step."""
        (q, k, _, beta), (error,), layout = inputs, tape, self.layout
        value = beta * error
        d_q = layout.read_transposed((d_y,), f) + layout.total(value * d_y) * k
        g = layout.write(g, q, (d_y,))
        d_value = layout.read(k, g[0])
        d_v = beta * d_value
        d_k = layout.read_transposed((value, -d_v), (*g, *f))
        return layout.write(g, k, (-d_v,)), (d_q, d_k, d_v, layout.total(d_value * error))


Cell = SrwmCell | DeltaRuleCell

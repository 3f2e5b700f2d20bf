"""What the backward pass keeps."""

import functools

import jax
import jax.numpy as jnp

from srwm_smt import bench, ops
from srwm_smt.ops import selection
from tests import marks
from tests.ops.test_operators import OPERATORS, PALLAS, public


def working_memory(function, arguments):
    gradient = jax.grad(lambda xs: jnp.square(function(*xs)[0]).sum())
    return jax.jit(gradient).lower(arguments).compile().memory_analysis().temp_size_in_bytes


def test_the_srwm_needs_a_fifth_of_a_plain_scans_memory(use):
    use("cpu")
    arguments = bench.random_inputs("srwm", 2, 1024, 3, 16)[:-1]
    plain = working_memory(
        lambda x, w0: ops.unroll(ops.srwm_step, jnp.stack([w0, w0]), x), arguments
    )
    assert working_memory(ops.srwm, arguments) < plain / 5


@marks.cases("name", sorted(selection.IMPLEMENTATIONS), quick=lambda name: name not in PALLAS)
def test_what_is_kept_grows_linearly_and_is_no_matrix_for_each_step(use, name):
    for operator in [o for o, x in OPERATORS.items() if name in selection.implementations(x)]:
        function = functools.partial(public(operator), **use(name))
        kept = []
        for length in (1024, 10240):
            arguments = bench.random_inputs(operator, 1, length, 8, 64)
            backward = jax.eval_shape(lambda xs, f=function: jax.vjp(f, *xs)[1], arguments)
            kept.append(sum(x.size for x in jax.tree.leaves(backward)))
            assert kept[-1] < length * arguments[-1].size / 6
        assert kept[1] <= 10.1 * kept[0]

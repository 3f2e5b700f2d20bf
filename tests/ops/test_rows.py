"""The CPU kernels of linear maps and LayerNorm, against plain JAX in float64."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

from srwm_smt import bench, nn
from srwm_smt.ops.cpu import library, rows
from srwm_smt.training import costs, parameters
from tests import cards, marks
from tests.helpers import assert_close, normal

# Rows, inputs, outputs, and whether a ReLU comes first and whether one follows. Zeros are skipped
# where the other side is a multiple of 128 wide.
LINEAR = {
    "ragged": (131, 21, 35, False, False),
    "ragged, with ReLUs": (290, 70, 3, True, True),
    "sparse input": (203, 150, 128, True, False),
    "sparse cotangent": (1100, 125, 77, False, True),
}


@pytest.mark.parametrize("isa", library.INSTRUCTION_SETS)
@pytest.mark.parametrize("case", LINEAR)
def test_a_linear_map(use, case, isa):
    use(f"cpu/{isa}")
    count, inputs, outputs, relu, is_sparse = LINEAR[case]
    layer, kept = rows.Layer(relu=relu), (normal(4, count, outputs) > 0) | (not is_sparse)
    shapes = (count, inputs), (inputs, outputs), (outputs,), (count, outputs)
    arguments = [normal(i, *shape) for i, shape in enumerate(shapes)]

    def plain(x, weights, bias, other):
        return (((x * (x > 0)) if relu else x) @ weights + bias + other) * kept

    bench.check_parity(lambda *x: rows.apply(layer, *x) * kept, plain, arguments, tolerance=1e-5)


@pytest.mark.parametrize("isa", library.INSTRUCTION_SETS)
@pytest.mark.parametrize("width", [21, 32])
def test_layer_norm(use, width, isa):
    use(f"cpu/{isa}")
    arguments = 30 + normal(0, 3, 50, width), normal(1, width), normal(2, width)
    arguments[0][0, 0] = 0

    def plain(x, scale, bias):
        centred = x - x.mean(-1, keepdims=True)
        return centred / (x.var(-1, keepdims=True) + 1e-5) ** 0.5 * scale + bias

    layer = rows.Layer(norm=True)
    for function in (functools.partial(rows.apply, layer), layer.plain):
        bench.check_parity(lambda *x, f=function: f(*x, None), plain, arguments, tolerance=2e-5)


def test_a_nan_stays_in_its_row(use):
    use("cpu")
    x = normal(0, 200, 128)
    x[7, 3] = np.nan
    y = rows.apply(rows.Layer(relu=True), x, normal(1, 128, 128), None, None)
    np.testing.assert_array_equal(np.isnan(y).all(1), np.arange(200) == 7)


def core_loss(core, **settings):
    params, rebuild = parameters.split(core(16, layers=1, heads=2, rngs=nnx.Rngs(0), **settings))
    x, key = normal(0, 4, 40, 16), jax.random.key(0)
    return lambda params: (rebuild(params)(x, key=key)[0] * x).sum(), params


@marks.cases(
    "core dropout",
    [(nn.SRWM, 0.0), (nn.SRWM, 0.5), (nn.GatedDeltaNet, 0.0), (nn.DeltaNet, 0.0)],
    quick=lambda core, dropout: core is nn.SRWM and not dropout,
)
def test_a_core_takes_the_kernels_unless_it_is_told_to_scan(use, core, dropout):
    use("cpu")
    losses = [core_loss(core, dropout=dropout, implementation=x) for x in ("auto", "scan")]
    traced = [jax.jit(jax.value_and_grad(loss)).trace(params) for loss, params in losses]
    assert [library.ROWS in str(x.jaxpr) for x in traced] == [True, False]
    assert_close(*(x.lower().compile()(losses[0][1]) for x in traced))


def test_they_count_as_products_and_lower_for_another_platform(use):
    use("cpu")
    arguments, layer = (normal(0, 200, 8), normal(1, 8, 4), None, None), rows.Layer()
    ours, plain = (
        jax.jit(jax.value_and_grad(lambda x, f=f: f(*x).sum())).trace(arguments)
        for f in (functools.partial(rows.apply, layer), layer.plain)
    )
    assert costs.model_flops(ours.jaxpr) == costs.model_flops(plain.jaxpr)
    assert library.ROWS not in ours.lower(lowering_platforms=("tpu",)).as_text()
    with cards.as_if("A100"):
        assert not rows.serves(*arguments[:2])

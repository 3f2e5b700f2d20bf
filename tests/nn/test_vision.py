import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from srwm_smt.nn.vision import Conv4, Res12, Training
from srwm_smt.ops import convolution, cpu, sharding
from srwm_smt.training import mesh, parameters
from tests import marks
from tests.helpers import assert_close, normal


def plain_conv(x, kernel):
    return jax.lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
    )


def plain_pool(x):
    return nnx.max_pool(x, (2, 2), (2, 2))


def plain_norm(x, params, name):
    return (
        jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * params[f"{name}/scale"]
        + params[f"{name}/bias"]
    )


def plain_conv4(params, x):
    for block in (f"blocks/{i}" for i in range(4)):
        x = plain_conv(x, params[f"{block}/kernel"]) + params[f"{block}/bias"]
        x = jax.nn.relu(plain_pool(plain_norm(x, params, f"{block}/norm")))
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def plain_res12(params, x):
    for block in (f"blocks/{i}" for i in range(4)):
        h = x
        for i in range(3):
            h = plain_norm(
                plain_conv(h, params[f"{block}/kernels/{i}"]), params, f"{block}/norms/{i}"
            )
            h = jax.nn.leaky_relu(h, 0.1) if i < 2 else h
        h += plain_norm(x @ params[f"{block}/shortcut"], params, f"{block}/shortcut_norm")
        x = plain_pool(jax.nn.leaky_relu(h, 0.1))
    return x.mean((1, 2))


def with_gradients(function, *arguments):
    def both(*arguments):
        y, transpose = jax.vjp(function, *arguments)
        return y, transpose(normal(9, *y.shape))

    return jax.jit(both)(*arguments)


def shaken(net):
    """Parameters with scales of either sign, and a function from them to the net."""
    params, rebuild = parameters.split(net)
    vectors = [name for name in params if name.endswith(("scale", "bias"))]
    return params | {x: normal(i, *params[x].shape) for i, x in enumerate(vectors)}, rebuild


def training(count, key=None):
    return Training(key, jnp.ones(count, bool), sharding.total)


@pytest.fixture(params=["portable", "avx2", "avx512", "not built"])
def kernels(request, monkeypatch):
    """Each instruction set of the CPU kernels, and XLA in their place."""
    if request.param == "not built":
        monkeypatch.setattr(cpu, "missing", lambda: "is not built")
        return
    monkeypatch.setenv("SRWM_SMT_MAX_ISA", request.param)
    if cpu.missing() or cpu.instruction_set() != request.param:
        pytest.skip(f"no {request.param} kernels here")


@marks.cases(
    "shape outputs",
    [((3, 5, 7, 1), 8), ((19, 13, 11, 16), 37), ((2, 1, 1, 9), 3), ((1, 40, 3, 33), 16)],
    quick=lambda shape, outputs: outputs == 37,
)
def test_convolution_is_xlas(kernels, shape, outputs):
    x, kernel = normal(0, *shape).round(1), normal(1, 3, 3, shape[-1], outputs)
    assert_close(
        with_gradients(convolution.convolve, x, kernel), with_gradients(plain_conv, x, kernel)
    )
    ours, plain = (
        with_gradients(function, x, kernel, normal(2, outputs))
        for function in (
            lambda x, kernel, bias: convolution.convolve(x, kernel, bias, relu_first=True),
            lambda x, kernel, bias: plain_conv(jax.nn.relu(x), kernel) + bias,
        )
    )
    assert_close(ours, plain)


@marks.cases("shape", [(2, 8, 8, 16), (3, 5, 7, 19), (1, 1, 2, 1)], lambda shape: shape[-1] == 19)
def test_overlapping_pooling_is_flaxs_ties_included(kernels, shape):
    x = normal(0, *shape).round() - 2
    plain = with_gradients(lambda x: nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1))), x)
    assert_close(with_gradients(convolution.overlapping_pool, x), plain, 1e-6)


def test_a_nan_is_not_lost_in_the_relu_or_the_pooling(kernels):
    x = np.zeros((1, 4, 4, 2), np.float32)
    x[0, 0, 0] = np.nan
    y = convolution.convolve(x, np.ones((3, 3, 2, 2), np.float32), relu_first=True)
    assert np.isnan(y).sum() == 4 * 2
    assert np.isnan(convolution.overlapping_pool(x)).sum() == 2


def test_convolution_maps_over_models_and_shards_over_images():
    x, kernels = normal(0, 4, 5, 5, 3), normal(1, 2, 3, 3, 3, 4)

    def sharded(convolve):
        mapped = jax.vmap(convolve, (None, 0), 1)
        specs = {"in_specs": (jax.P(mesh.AXIS), jax.P()), "out_specs": jax.P(mesh.AXIS)}
        return with_gradients(jax.shard_map(mapped, mesh=mesh.data_mesh(), **specs), x, kernels)

    assert_close(sharded(convolution.convolve), sharded(plain_conv))


def test_pooling_drops_odd_edges_and_gives_a_tie_one_gradient():
    x = normal(0, 2, 5, 7, 3).round()
    assert_close(with_gradients(convolution.max_pool, x), with_gradients(plain_pool, x), 0)


def test_conv4_trains_as_its_equations_say():
    params, rebuild = shaken(Conv4(35, 3, channels=8, rngs=nnx.Rngs(0)))
    x = normal(0, 6, 35, 35, 3)
    ours = with_gradients(lambda p, x: rebuild(p)(x, training(6)), params, x)
    plain = with_gradients(plain_conv4, params, x)
    chex.assert_shape(ours[0], (6, 32))
    for i in range(4):  # BatchNorm cancels these, which leaves only rounding.
        assert abs(ours[1][0].pop(f"blocks/{i}/bias")).max() < 1e-4
        del plain[1][0][f"blocks/{i}/bias"]
    assert_close(ours, plain, 1e-3)


def test_res12_computes_as_its_equations_say():
    params, rebuild = shaken(Res12(1, rngs=nnx.Rngs(0)))
    x = normal(0, 4, 32, 32, 1)
    ours = jax.jit(lambda p: rebuild(p)(x, training(4)))(params)
    assert_close(ours, jax.jit(plain_res12)(params, x), 1e-3)


def test_batch_norm_pools_the_counted_images_of_all_devices():
    params, rebuild = shaken(Conv4(16, 1, channels=4, rngs=nnx.Rngs(0)))
    x, counted = normal(0, 6, 16, 16, 1), np.array([1, 1, 1, 1, 0, 0], bool)

    def run(params, batch):
        net = rebuild(params)
        features = net(batch[0], Training(None, batch[1], sharding.total))
        return features, jax.tree.map(lambda x: x[None], parameters.statistics(net))

    features, statistics = mesh.mapped(run)(params, (x, counted))
    assert_close(features[:4], plain_conv4(params, x[:4]), 1e-3)
    y = plain_conv(x[:4], params["blocks/0/kernel"]) + params["blocks/0/bias"]
    assert_close(statistics["blocks/0/norm/mean"][1], 0.1 * y.mean((0, 1, 2)))
    assert_close(
        statistics["blocks/0/norm/variance"][1], 0.9 + 0.1 * y.var((0, 1, 2), ddof=1), 1e-6
    )


def test_res12_drops_whole_channels():
    block = Res12(1, dropout=0.5, rngs=nnx.Rngs(0)).blocks[0]
    dropped = np.asarray(block(normal(0, 4, 8, 8, 1), training(4, jax.random.key(0))) == 0)
    assert (dropped.all((1, 2)) == dropped.any((1, 2))).all()
    assert 0.4 < dropped.mean() < 0.6

"""What unit heads compute, and that nothing of one kind of head loads into another."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

from srwm_smt import InputError, bench, nn, ops
from srwm_smt.ops.verification import verify_kernels
from tests.helpers import assert_close, normal

X = normal(0, 2, 5, 8)


def test_the_first_heads_follow_the_equation_and_the_others_stay_as_published():
    x, w0, _ = bench.random_inputs("srwm", 1, 6, 3, 4)
    y, offset = ops.srwm(x, w0, unit_heads=2)
    assert_close(y[:, :, 2], ops.srwm(x, w0)[0][:, :, 2], 1e-6)
    for head in range(2):
        w = np.float64(w0[head])
        for t, row in enumerate(x[0, :, head]):
            expected, q, k, b = np.split(row @ w, 4)
            q, k = (z / np.sqrt(z @ z + 1e-6) for z in (q, k))
            w = w + np.outer(k, (q - k) @ w / (1 + np.exp(-b)).repeat(4))
            assert_close(y[0, t, head], expected)
        assert_close(w0[head] + offset[0, head], w)


@pytest.mark.parametrize("radius", [0, 16])
def test_a_key_of_zero_length_writes_nothing_and_has_a_gradient(radius):
    x, w0, _ = bench.random_inputs("srwm", 2, 6, 1, 4)
    w0[..., 8:12], x[1] = 0, 0

    def run(implementation):
        options = {"unit_heads": 1, "radius": radius, "implementation": implementation}
        return lambda x, w0: ops.srwm(x, w0, **options)

    assert not run("auto")(x, w0)[1].any()
    bench.check_parity(run("auto"), run("scan"), (x, w0))


@pytest.mark.parametrize("core", [nn.SRWM, nn.SRDeltaNet])
def test_a_new_unit_head_writes_along_its_input(core):
    keys = core(8, layers=1, heads=2, unit_heads=1, rngs=nnx.Rngs(0)).inspect(X[:, :1]).keys
    x = X[:, 0, :4] if core is nn.SRWM else np.exp(X[:, 0, :4])
    assert_close(keys[0, :, 0, 0], x / np.linalg.norm(x, axis=1, keepdims=True))


@pytest.mark.parametrize("count", [-1, 3, 0.5])
def test_their_number_is_checked(count):
    with pytest.raises(InputError, match="unit_heads must be from 0 to the 2 heads"):
        nn.SRWM(8, heads=2, unit_heads=count, rngs=nnx.Rngs(0))(X)


@pytest.mark.filterwarnings("error")
def test_the_check_before_training_takes_any_number():
    arguments = bench.random_inputs("srwm", 1, 2, 5, 2)
    verify_kernels(lambda *x: ops.srwm(*x, unit_heads=4), *arguments)


@pytest.mark.parametrize("core", [nn.SRWM, nn.SRDeltaNet])
@pytest.mark.parametrize(("saved", "loading"), [*itertools.permutations(range(3), 2)])
def test_no_weights_or_states_cross(tmp_path, core, saved, loading):
    def build(count):
        return core(8, layers=1, heads=2, unit_heads=count, rngs=nnx.Rngs(0))

    source, state = build(saved), build(saved).initial_state(2)
    nn.save_state(tmp_path / "state.safetensors", state)
    with pytest.raises(InputError, match="another model's"):
        nn.load_state(tmp_path / "state.safetensors", build(loading).initial_state(2))
    with pytest.raises(InputError, match=f"has unit_heads={loading}"):
        build(loading)(X, state)

    def updated(model, weights):
        nnx.update(model, weights)
        return model

    def merged(model, weights):
        return nnx.merge(nnx.graphdef(model), weights)

    def replaced(model, weights):
        nnx.replace_by_pure_dict(own := nnx.state(model), weights)
        return merged(model, own)

    pure = nnx.to_pure_dict(nnx.state(source))
    for load, weights in [
        (updated, nnx.state(source)),
        *((f, pure) for f in (updated, merged, replaced)),
    ]:
        jax.eval_shape(load(build(saved), weights), X)
        with pytest.raises((ValueError, TypeError, KeyError)):
            jax.eval_shape(load(build(loading), weights), X)

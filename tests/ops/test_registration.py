"""An operator from outside the package gets all that the built-in ones have."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import InputError, bench, cli, ops
from srwm_smt.ops.verification import verify_kernels
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.usefixtures("own_registry")


def step(f, k, v):
    f = f + k[..., :, None] * v[..., None, :]
    return f, jnp.einsum("bhi,bhio->bho", k, f)


def parallel(k, v, state):
    f = state[:, None] + jnp.cumsum(k[..., :, None] * v[..., None, :], axis=1)
    return jnp.einsum("bthi,bthio->btho", k, f), f[:, -1]


def test_an_outside_operator_needs_only_public_names():
    wrong = ops.Implementation("wrong", lambda k, v, f: parallel(k, 2 * v, f))
    fast = ops.Implementation("parallel", parallel, platform="cpu")
    shapes = {"inputs": {"k": "B T H d", "v": "B T H d_v"}, "state": "B H d d_v"}
    hebbian = ops.register_operator(
        ops.Operator("hebbian", step, implementations=[fast, wrong], **shapes)
    )
    k, v, _ = arguments = bench.random_inputs("hebbian", 2, 5, 3, 4, d_out=6)
    expected = np.einsum("bthi,bshi,ts,bsho->btho", k, k, np.tri(5), v)
    assert_close(hebbian(k, v)[0], expected)
    assert ops.explain(hebbian, k, v).implementation == "parallel"

    reset = np.ones((2, 5), bool)
    assert ops.explain(hebbian, k, v, reset=reset).implementation == "scan"
    assert_close(hebbian(*arguments, reset=reset)[0], (k * k).sum(-1, keepdims=True) * v)

    scan = functools.partial(hebbian, implementation="scan")
    bench.check_parity(hebbian, scan, arguments)
    with pytest.raises(AssertionError, match="differs from the reference in gradient 0"):
        bench.check_parity(functools.partial(hebbian, implementation="wrong"), scan, arguments)

    rows = {x["implementation"]: x for x in bench.run(["hebbian"], [(2, 5, 3, 4)], rounds=1)}
    assert list(rows) == ["scan", "parallel", "wrong"]
    assert rows["parallel"]["total_ms"] > 0
    assert rows["parallel"]["error"] < 1e-5 < rows["wrong"]["error"]


PARALLEL = ops.Implementation("parallel", parallel, platform="cpu")
WRONG = ops.Implementation("wrong", lambda k, v, f: parallel(k, 2 * v, f))
HEBBIAN = ops.Operator("hebbian", step, inputs={"k": "B T H d", "v": "B T H d"}, state="B H d d")
K, V = normal(0, 2, 2, 5, 3, 4)


def registered(*implementations, **changes):
    record = dataclasses.replace(HEBBIAN, implementations=implementations, **changes)
    return ops.register_operator(record)


def test_training_checks_each_choice_until_one_passes(capsys):
    hebbian = registered(WRONG, dataclasses.replace(WRONG, name="worse"), PARALLEL)
    with pytest.warns(RuntimeWarning) as caught:
        verify_kernels(hebbian, K, V)
    said = [str(x.message).partition(" failed")[0] for x in caught]
    assert said == [
        "ops.hebbian falls back to `worse`: `wrong`",
        "ops.hebbian falls back to `parallel`: `worse`",
    ]
    assert capsys.readouterr().err == "Kernel: ops.hebbian uses `parallel`.\n"
    assert_close(hebbian(K, V), hebbian(K, V, implementation="scan"))


def test_the_doctor_checks_and_times_it(own_registry, monkeypatch, capsys):
    own_registry.clear()
    for name in ("_convolution", "_attention"):
        monkeypatch.setattr(f"srwm_smt.doctor.kernels.{name}", lambda *_: {"detail": ""})
    registered(PARALLEL, WRONG, doctor_shapes=[(1, 2, 1, 2)])
    with pytest.raises(SystemExit, match="1"):
        cli.main(["doctor", "--only=kernels,speed", "--json"])
    rows = json.loads(capsys.readouterr().out)["checks"]
    assert {x["check"]: x["status"] for x in rows if "hebbian" in x["check"]} == {
        "hebbian (parallel)": "ok",
        "hebbian (wrong)": "failed",
        "hebbian, 1x2x1x2": "ok",
    }


@pytest.mark.parametrize("name", ["scan", "parallel"])
def test_it_runs_under_shard_map(name):
    function = functools.partial(registered(PARALLEL), implementation=name)
    mesh, rows = jax.sharding.Mesh(jax.devices(), "data"), jax.P("data")
    sharded = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows)
    bench.check_parity(sharded, function, (K, V))


def test_options_and_inputs_with_no_time_axis_reach_the_step():
    def decaying(h, decay, x, *, gain):
        h = decay * h + gain * x
        return h, h

    inputs = {"decay": "B? D", "x": "B T D"}
    record = ops.Operator("ema", decaying, inputs=inputs, state="B D", options={"gain": 1.0})
    ema, decay, x = ops.register_operator(record), np.full(1, 0.5), np.ones((1, 3, 1))
    assert_close(ema(decay, x)[0].ravel(), np.array([1, 1.5, 1.75]))
    assert_close(ema(decay[None], x, state=2 * x[:, 0], gain=0.0)[1], np.array([[0.25]]))
    assert [x.shape for x in bench.random_inputs("ema", 2, 3, 1, 4)] == [(4,), (2, 3, 4), (2, 4)]


def test_derived_sizes_reach_the_state_and_the_benchmark():
    def shift(h, x):
        h = jnp.concatenate([h[:, x.shape[1] :], x], axis=1)
        return h, h

    narrow = ops.Implementation("narrow", shift, unsupported=lambda call: f"{call.sizes['n']}")
    ops.register_operator(
        ops.Operator(
            "shift",
            shift,
            inputs={"x": "B T d"},
            state="B n",
            implementations=[narrow],
            derived_sizes=lambda sizes: {"n": 2 * sizes["d"]},
        )
    )
    assert bench.random_inputs("shift", 2, 3, 1, 4)[-1].shape == (2, 8)
    assert [x["implementation"] for x in bench.run(["shift"], [(2, 3, 1, 4)], 1)] == ["scan"]


def test_an_implementation_says_what_it_supports():
    def small(call):
        return "needs d ≤ 2" if call.sizes["d"] > 2 else None

    hebbian = registered(
        dataclasses.replace(PARALLEL, unsupported=small),
        ops.Implementation("shy", parallel, avoid=lambda call: f"is slow on {call.platform}"),
    )
    assert ops.explain(hebbian, K, V) == ("scan", "`parallel` needs d ≤ 2. `shy` is slow on cpu.")
    assert ops.explain(hebbian, K[..., :2], V[..., :2]).implementation == "parallel"
    assert_close(hebbian(K, V, implementation="shy"), hebbian(K, V))
    with pytest.raises(InputError, match="`parallel` implementation needs d ≤ 2"):
        hebbian(K, V, implementation="parallel")
    with pytest.raises(InputError, match="`shy` implementation does not support `reset`"):
        hebbian(K, V, reset=np.ones((2, 5), bool), implementation="shy")


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((K,), {}, TypeError, r"hebbian takes \['k', 'v'\]; got 1 arrays"),
        ((K, V[:1]), {}, InputError, r"v must have shape \[B=2, T=5, H=3, d=4\]"),
        ((K, V, K), {}, InputError, r"state must have shape \[B=2, H=3, d=4, d=4\]"),
        ((K, V), {"resets": None}, InputError, "option 'resets'. Did you mean 'reset'"),
    ],
)
def test_a_bad_call_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        registered()(*arguments, **options)


@pytest.mark.parametrize(
    ("implementations", "changes", "message"),
    [
        ((), {"inputs": {"k": "T B H d"}}, 'starts with "B T"'),
        ((), {"state": "H d"}, "state must start with B"),
        ((), {"state": "B n"}, "use the inputs' axes"),
        ((PARALLEL, PARALLEL), {}, "distinct names"),
        ((ops.Implementation("scan", parallel),), {}, "distinct names"),
        ((ops.Implementation("x", parallel, platform="gpu"),), {}, "Unknown platform 'gpu'"),
    ],
)
def test_a_bad_record_is_named(implementations, changes, message):
    with pytest.raises(InputError, match=message):
        registered(*implementations, **changes)

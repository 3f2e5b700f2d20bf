import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from srwm_smt import InputError, nn
from srwm_smt.nn.cores import CORES, make_core
from srwm_smt.nn.fast_weights import elu_features
from srwm_smt.ops import parity
from srwm_smt.training import optimizers, parameters
from tests import marks
from tests.helpers import assert_close, golden, normal

# Every registered core with its defaults, and then those settings that change a core's code.
CASES = {name: (name, {}) for name in CORES.factories} | {
    "gated_deltanet": ("gated_deltanet", {"negative_eigenvalues": True}),
    "transformer": ("transformer", {"window": 3}),
    "srwm-one-gate": ("srwm", {"gates": 1}),
    "srwm-convolved": ("srwm", {"short_convolution": True, "radius": 2.0, "unit_heads": 1}),
    "sr_deltanet-unit": ("sr_deltanet", {"unit_heads": 1}),
    "deltanet-convolved": ("deltanet", {"short_convolution": True}),
}
MEMORYLESS = ("fake_sr", "feedforward")
X = normal(0, 2, 6, 8)


def every_core(*quick):
    """Only the cores that are named are quick tests; by default all are."""
    return marks.cases("name", CASES, lambda name: not quick or name in quick)


def build(name, **settings):
    name, own = CASES[name]
    return make_core(name, 8, rngs=nnx.Rngs(0), **{"layers": 2, "heads": 2} | own | settings)


def test_the_feature_map_matches_the_authors_and_survives_low_inputs():
    vectors = golden("delta_op")
    assert_close(elu_features(vectors["q_raw"]), vectors["q"], 1e-6)
    with jax.enable_x64():
        assert_close(elu_features(vectors["k_raw"], 1e-5), vectors["k_eps"], 1e-10)
    assert_close(elu_features(jnp.full(4, -30.0)), np.full(4, 0.25))


@pytest.mark.parametrize(
    ("name", "count"),
    # The paper's agents, less their vision net, projection and heads, and any unused LayerNorm.
    [("fake_sr", 958_544 - 512), ("deltanet", 1_054_800), ("srwm", 967_760 - 512),
     ("sr_deltanet", 976_208 - 512)],
)  # fmt: skip
def test_parameter_counts_are_the_papers(name, count):
    core = make_core(name, 128, heads=8, ff_width=512, softmax_input=True, rngs=nnx.Rngs(0))
    vision, projection, heads = 626_272 - 258 * 16, 258 * 128, 129 * 16
    ours = sum(x.size for x in parameters.split(core)[0].values())
    assert ours == count - vision - projection - heads


def test_lstm_matches_flax():
    core = nn.LSTM(8, rngs=nnx.Rngs(0))
    layer, cell = core.layers[0], nnx.OptimizedLSTMCell(8, 8, rngs=nnx.Rngs(1))
    cell.dense_i.kernel[...] = layer.from_input.kernel[...]
    cell.dense_h.kernel[...] = layer.from_hidden.kernel[...]
    cell.dense_h.bias[...] = layer.from_input.bias[...] + layer.from_hidden.bias[...]
    carry = core.initial_state(2)[0]
    for t in range(6):
        carry, _ = cell(carry, X[:, t])
    assert_close(core(X)[1], (carry,))


@every_core(*CORES.factories, "srwm-convolved")
def test_streaming_and_resets_agree_with_one_pass(name):
    core = build(name)
    run = jax.jit(lambda *arguments: core(*arguments))
    whole, last = run(X)
    first, middle = run(X[:, :3], core.initial_state(2))
    second, end = run(X[:, 3:], middle)
    chex.assert_shape(whole, X.shape)
    chex.assert_trees_all_equal_shapes_and_dtypes(last, core.initial_state(2))
    assert_close((jnp.concatenate([first, second], 1), end), (whole, last))

    reset = np.zeros((2, 6), bool)
    reset[0, 3] = True
    outputs, _ = run(X, None, reset)
    fresh, _ = run(X[:, 3:], core.initial_state(2))
    assert_close((outputs[0, 3:], outputs[1]), (fresh[0], whole[1]))
    assert np.allclose(fresh, second, atol=1e-6) == (name in MEMORYLESS)


@every_core("srwm-convolved", "transformer", "lstm")
def test_a_padded_row_is_the_row_alone(name):
    core, kept = build(name, layers=1), np.array([0, 2, 3, 5])
    mask, reset = np.zeros((2, 8), bool), np.zeros((2, 8), bool)
    mask[:, kept] = reset[0, 1] = reset[1, 7] = True  # Both resets fall on padding.
    params, rebuild = parameters.split(core)
    run = jax.jit(lambda *arguments, **named: core(*arguments, **named)[1])
    state, later = run(X), normal(1, 2, 3, 8)
    x = np.where(mask[..., None], normal(2, 2, 8, 8), np.nan)

    def padded(params, x):
        y, last = rebuild(params)(x, state, reset, mask=mask)
        return y, rebuild(params)(later, last)[0]

    def alone(params, x):
        core = rebuild(params)
        y, last = core(x[:, kept], state, np.eye(2, 4, 1, bool) & [[True], [False]])
        y_later = core(later, last, np.eye(2, 3, -1, bool))[0]
        return jnp.zeros_like(x).at[:, kept].set(y), y_later

    ones = np.ones_like(x), later
    found, expected = (parity.both_passes(f)(ones, params, x) for f in (padded, alone))
    assert_close(found, expected)
    assert not found["output"][0][~mask].any()
    assert not found["gradient"][1][~mask].any()
    chex.assert_trees_all_equal(run(x, state, mask=np.zeros_like(mask)), state)


@every_core("srwm-convolved", "transformer", "lstm")
def test_a_nan_does_not_cross_a_reset(name):
    core, x, reset = build(name), X.copy(), np.eye(2, 6, 3, bool)
    x[0, 1] = np.nan
    run = jax.jit(lambda *arguments: core(*arguments))
    _, state = run(X, core.initial_state(2), np.zeros_like(reset))
    broken = jax.tree.map(lambda leaf: leaf.at[0].set(np.nan) if leaf.ndim > 1 else leaf, state)
    (y, last), (expected, _) = run(x, broken, reset), run(X, state, reset)
    assert_close((y[0, 3:], y[1]), (expected[0, 3:], expected[1]))
    assert np.isnan(y[0, 1]).all()
    assert np.isfinite(run(X, last, np.zeros_like(reset))[0]).all()


@pytest.mark.parametrize("largest_beta", [1, 2])
def test_gated_deltanet_follows_its_equations_a_token_at_a_time(largest_beta):
    core = build("gated_deltanet", layers=1, negative_eigenvalues=largest_beta == 2)
    p = {k.removeprefix("mixers/0/"): np.float64(x) for k, x in parameters.split(core)[0].items()}
    assert ((np.exp(p["decay_log_scale"]) < 16) & (np.exp(p["decay_step_bias"]) < 0.106)).all()

    def sigmoid(z):
        return 1 / (1 + np.exp(-z))

    state, s, recent = None, np.zeros((2, 4, 4)), np.zeros((4, 24))
    for h in X[0]:
        x = (h - h.mean()) / np.sqrt(h.var() + 1e-5)
        recent = np.vstack([recent[1:], x @ p["project/kernel"]])
        z = (recent * p["convolution/kernel"]).sum(0)
        q, k, v = (z * sigmoid(z)).reshape(3, 2, 4)
        q, k = (z / np.sqrt((z * z).sum(-1, keepdims=True) + 1e-6) for z in (q, k))
        b, a = (x @ p["rates/kernel"]).reshape(2, 2, 1, 1)
        step = np.log1p(np.exp(a + p["decay_step_bias"][:, None, None]))
        s *= np.exp(-np.exp(p["decay_log_scale"])[:, None, None] * step)
        s += k[:, :, None] * largest_beta * sigmoid(b) * (v[:, None] - k[:, None] @ s)
        y = (q[:, None] @ s)[:, 0] / 2
        y /= np.sqrt((y * y).mean(-1, keepdims=True) + 1e-5)
        gate = x @ p["gate/kernel"]
        found, state = core.mixers[0](h[None, None], state, None)
        assert_close(found[0, 0], h + (y.ravel() * gate * sigmoid(gate)) @ p["out/kernel"])
    assert_close(state, (s[None], recent[None, 1:]))


def test_weight_decay_spares_the_rates_of_forgetting():
    params = parameters.split(build("gated_deltanet", layers=1))[0]
    adam = optimizers.adamw(lambda _: 1.0, weight_decay=0.5, clip_norm=0, b2=0.9, eps=1e-8)
    zeros = jax.tree.map(np.zeros_like, params)
    updates, _ = jax.jit(lambda: adam.update(zeros, adam.init(params), params))()
    spared = {"mixers/0/decay_log_scale", "mixers/0/decay_step_bias"}
    assert spared < params.keys()
    assert_close(updates, {name: -0.5 * x * (name not in spared) for name, x in params.items()})


@every_core("srwm", "gated_deltanet")
def test_every_parameter_gets_a_gradient_in_bfloat16(name):
    core = build(name, dtype=jnp.bfloat16, layers=1)
    params, rebuild = parameters.split(core)

    def loss(params):
        outputs, state = rebuild(params)(X)
        return jnp.square(outputs).sum(), (outputs, state)

    gradients, (outputs, state) = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert all(np.abs(g).max() > 0 for g in gradients.values())
    assert all(x.dtype == jnp.float32 for x in jax.tree.leaves((gradients, state)))
    assert_close(outputs, build(name, layers=1)(X)[0], 0.03)


@every_core("srwm", "transformer", "lstm", "feedforward")
def test_dropout_needs_a_key(name):
    core = build(name, dropout=0.5)
    plain, _ = core(X)
    assert_close(plain, build(name)(X)[0], 0)
    one, again, other = (core(X, key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert np.array_equal(one, again)
    assert not np.allclose(one, other)


def test_a_transformer_sees_its_window_and_nothing_later():
    core = build("transformer", layers=1)
    influence = abs(jax.jit(jax.jacrev(lambda x: core(x[None])[0][0]))(X[0])).sum((1, 3))
    np.testing.assert_array_equal(influence > 0, np.tri(6) - np.tri(6, k=-3))


def test_an_srwm_that_may_not_write_has_no_memory():
    core = build("srwm", writes="")
    assert_close(core(X)[0][:, 3:], core(X[:, 3:])[0])


def test_the_fast_weight_norm_is_the_largest_heads_even_near_overflow():
    core = build("srwm")
    first, second = core.initial_state(2)
    assert_close(core.fast_weight_norm((first, second.at[1, 0].set(1e30))), 1e30 * 64**0.5)
    expected = max(np.linalg.norm(mixer.w0[...], axis=(1, 2)).max() for mixer in core.mixers)
    assert_close(core.fast_weight_norm((first, second)), expected)
    assert build("fake_sr").fast_weight_norm(((), ())) is None


def test_mistakes_are_named():
    with pytest.raises(InputError, match="Did you mean 'deltanet'"):
        make_core("delta_net", 8, rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match="`heads` must divide the width, 8; got 3"):
        build("srwm", heads=3)
    with pytest.raises(InputError, match=r"inputs must have shape \[B, T, D=8\], got \[6, 8\]"):
        build("lstm")(X[0])
    with pytest.raises(InputError, match="each of the 2 layers"):
        build("srwm")(X, X)


def test_the_srwms_keys_queries_and_gates_make_its_writes():
    core = build("srwm", layers=1, radius=0, unit_heads=1)
    found, w = core.inspect(X), core.mixers[0]._w0()
    first = w
    for t in range(6):
        k, q, gates, norms = (x[0, :, t] for x in found)
        w = w + k[..., None] * ((q - k)[..., None, :] @ w) * gates[..., None, :].repeat(4, -1)
        assert_close(norms, jnp.linalg.norm(w, axis=(2, 3)))
    assert_close(first + core(X)[1][0]["unit_heads_1"], w)


@pytest.mark.parametrize("name", ["deltanet-convolved", "gated_deltanet"])
def test_a_deltanets_first_write_lies_along_its_key(name):
    core = build(name, layers=1)
    found, ((f, _),) = core.inspect(X[:, :1]), core(X[:, :1])[1]
    k = found.keys[0, :, 0, :, :, None]
    assert_close(k @ k.mT @ f / (k.mT @ k), f)
    assert_close(found.norms[0, :, 0], jnp.linalg.norm(f, axis=(2, 3)))


@every_core("srwm-convolved", "lstm", "fake_sr")
def test_inspecting_packed_and_padded_episodes_is_inspecting_each_alone(name):
    counts = {"srwm": 4, "deltanet": 1, "gated_deltanet": 1, "sr_deltanet": 4}
    count, core = 1 if name == "srwm-one-gate" else counts.get(CASES[name][0]), build(name)
    if not count:
        assert core.inspect(X) is None
        return
    mask, reset = np.tile(np.arange(6) != 1, (2, 1)), np.tile(np.arange(6) == 3, (2, 1))
    earlier = normal(1, 2, 1, 8)
    found = jax.jit(core.inspect)(
        np.where(mask[..., None], X, np.nan), core(earlier)[1], reset, mask=mask
    )
    chex.assert_shape(found, [(2, 2, 6, 2, 4)] * 2 + [(2, 2, 6, 2, count), (2, 2, 6, 2)])
    alone = jax.jit(core.inspect)
    first, second = alone(np.hstack([earlier, X[:, [0, 2]]])), alone(X[:, 3:])
    for x, a, b in zip(found, first, second, strict=True):
        assert_close((x[:, :, [0, 2]], x[:, :, 3:]), (a[:, :, 1:], b))
        assert not x[:, :, 1].any()


def test_the_later_start_changes_the_query_and_the_gates_alone():
    old, new = (
        nn.SRWM(8, layers=1, heads=2, rngs=nnx.Rngs(0), **options).mixers[0].w0[...]
        for options in ({}, {"query_scale": 0.01, "gate_mean": -1.0})
    )
    y, q, k, b = np.split(old, 4, axis=-1)
    assert_close(new, np.concatenate([y, 0.01 * q, k, b - 1], axis=-1), 1e-6)

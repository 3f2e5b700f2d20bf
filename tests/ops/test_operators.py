"""One suite for every implementation of every registered operator."""

import functools
import itertools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec
from jax.test_util import check_grads

from srwm_smt import InputError, bench, ops
from srwm_smt.nn.fast_weights import sr_delta_rule
from srwm_smt.ops import parity, selection
from srwm_smt.training import mesh
from tests import marks
from tests.helpers import assert_close, golden, normal

OPERATORS = dict(selection.OPERATORS)
CPU_KERNELS = ["cpu/portable", "cpu/avx2", "cpu/avx512"]
PALLAS = sorted({x.name for o in OPERATORS.values() for x in o.implementations if x.interpret})
GATED = ["gated_delta_rule", "channel_gated_delta_rule"]
BLOCKS = ["Wy", "Wq", "Wk", "Wb"]


def public(operator):
    """The public function that runs an operator, with its float arguments in the record's order."""

    def gated(q, k, v, beta, log_decay, state=None, **options):
        return ops.delta_rule(q, k, v, beta, state, log_decay=log_decay, **options)

    return gated if operator in GATED else getattr(ops, operator)


def cases(names, rows):
    """Interpreters take seconds a case, so theirs are slow tests."""
    return marks.cases(names, rows, lambda *row: not any(x in PALLAS for x in row))


def every_precision(operator, quick):
    """Of the interpreted kernels, only those in `quick` are quick tests."""
    rows = [(name, np.float64, 1e-10) for name in plain_jax(operator)]
    rows += [(name, np.float32, 1e-4) for name in ["scan", *every_instruction_set(operator)]]
    return marks.cases("name dtype tolerance", rows, lambda x, *_: x not in PALLAS or x in quick)


def implementations(operator):
    return [x.name for x in OPERATORS[operator].implementations]


def every_instruction_set(operator):
    return [x for name in implementations(operator) for x in {"cpu": CPU_KERNELS}.get(name, [name])]


def plain_jax(operator):
    return ["scan", *(x.name for x in OPERATORS[operator].implementations if not x.platform)]


def every_implementation(*others, fast=True):
    """Each fast one and `others`. The three delta rules share their code, so one stands for all."""
    operators = [o for o in OPERATORS if o not in ("delta_rule", GATED[1])]
    rows = [(o, n) for o in operators for n in [*others, *(implementations(o) if fast else [])]]
    return cases("operator name", rows)


def swap(x):
    return x.swapaxes(1, 2)


def assert_matches_vectors(function, vectors, inputs, outputs, dtype, tolerance):
    with jax.enable_x64(dtype == np.float64):
        arguments = {name: vectors[name].astype(dtype) for name in inputs}

        def loss(arguments, names):
            results = dict(zip(outputs, function(arguments), strict=True))
            return sum((results[n] * vectors[f"ct_{n}"].astype(dtype)).sum() for n in names)

        assert_close(list(function(arguments)), [vectors[name] for name in outputs], tolerance)
        for prefix, names in (("grad", ["y"]), ("gradfull", outputs)):
            gradients = jax.jit(jax.grad(functools.partial(loss, names=names)))(arguments)
            assert_close(gradients, {n: vectors[f"{prefix}_{n}"] for n in inputs}, tolerance)


def join_blocks(arguments):
    return jnp.concatenate([arguments[f"{block}0"] for block in BLOCKS], -1)


def split_blocks(w):
    d, m = w.shape[-2:]
    return jnp.split(w, [m - 2 * d - 4, m - d - 4, m - 4], -1)


@every_precision("srwm", quick=["pallas_mosaic"])
def test_srwm_matches_the_authors(use, name, dtype, tolerance):
    options = use(name)

    def function(a):
        y, offset = ops.srwm(swap(a["x"]), join_blocks(a), **options)
        return swap(y), *split_blocks(join_blocks(a) + offset)

    inputs, outputs = ["x", *(f"{b}0" for b in BLOCKS)], ["y", *(f"{b}T" for b in BLOCKS)]
    assert_matches_vectors(function, golden("srwm_op"), inputs, outputs, dtype, tolerance)


@every_precision("delta_rule", quick=["pallas_gpu", "pallas_tpu"])
def test_delta_rule_matches_the_authors(use, name, dtype, tolerance):
    options = use(name)

    def function(a):
        q, k, v, beta = (swap(a[name]) for name in ("q", "k", "v", "beta"))
        y, f = ops.delta_rule(q, k, v, beta[..., 0], a["F0"], **options)
        return swap(y), f

    inputs = ["q", "k", "v", "beta", "F0"]
    assert_matches_vectors(function, golden("delta_op"), inputs, ["y", "FT"], dtype, tolerance)


@pytest.mark.parametrize("prefix", ["head", "channel"])
@cases("name", ["scan", *every_instruction_set("delta_rule")])
def test_gated_delta_rule_matches_the_authors(use, name, prefix):
    vectors, names = golden("gated_delta_op"), ["q", "k", "v", "beta", "log_decay", "state"]
    arguments = [vectors[f"{prefix}_{x}" if x == "log_decay" else x] for x in names]
    function = functools.partial(public(GATED[0]), **use(name))
    found = parity.both_passes(function)((vectors["ct_y"], vectors["ct_state"]), *arguments)
    assert_close(list(found["output"]), [vectors[f"{prefix}_{x}"] for x in ("y", "final")])
    assert_close(list(found["gradient"]), [vectors[f"{prefix}_grad_{x}"] for x in names])


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="needs a later Mosaic GPU interpreter")
@pytest.mark.parametrize("operator", ["srwm", GATED[1]])
def test_mosaic_gpus_own_interpreter_agrees(operator):
    from jax.experimental.pallas import mosaic_gpu as plgpu

    function = functools.partial(public(operator), reset=np.eye(1, 18, 9, bool))
    kernel = functools.partial(
        function, implementation="pallas_mosaic", interpret=plgpu.InterpretGPUParams()
    )
    arguments = operands(operator, batch=1, length=18, heads=1)
    scan = functools.partial(function, implementation="scan")
    assert_close(both_passes(kernel, arguments), both_passes(scan, arguments))


@pytest.mark.parametrize(
    ("name", "dtype", "tolerance"), [("scan", np.float64, 1e-10), ("auto", np.float32, 1e-4)]
)
def test_sr_deltanet_matches_the_authors(name, dtype, tolerance):
    def function(a):
        x, w0 = jax.nn.softmax(swap(a["x_raw"])), join_blocks(a)
        y, (offset, f) = sr_delta_rule(x, w0, (None, a["F0"]), implementation=name)
        return swap(y), *split_blocks(w0 + offset), f

    inputs = ["x_raw", *(f"{b}0" for b in BLOCKS), "F0"]
    outputs = ["y", *(f"{b}T" for b in BLOCKS), "FT"]
    assert_matches_vectors(function, golden("sr_deltanet_op"), inputs, outputs, dtype, tolerance)


def operands(operator, batch=2, length=5, heads=3, d=4, d_out=None, gates=4, per_example=False):
    """An operator's float arguments, the state last."""
    d_out, sequence = d_out or d, (batch, length, heads)
    if operator == "srwm":
        matrix = (heads, d, d_out + 2 * d + gates)
        w0 = normal(1, *[batch][:per_example], *matrix) / np.float32(d**0.5)
        return 0.5 * normal(0, *sequence, d), w0, 0.1 * normal(2, batch, *matrix)
    if operator != "delta_rule":
        return bench.random_inputs(operator, batch, length, heads, d, d_out=d_out)
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in normal(0, 2, *sequence, d))
    beta = 1 / (1 + np.exp(normal(2, *sequence)))
    return q, k, normal(1, *sequence, d_out), beta, normal(3, batch, heads, d, d_out)


def both_passes(function, arguments):
    def run(*arguments):
        results, backward = jax.vjp(function, *arguments)
        return results, backward(tuple(normal(9, *x.shape).astype(x.dtype) for x in results))

    return jax.jit(run)(*arguments)


AWKWARD = {
    "srwm-long": ("srwm", {"d": 16, "length": 130}, {}),
    "srwm-one-gate": ("srwm", {"d": 16, "length": 64, "gates": 1, "per_example": True}, {}),
    "srwm-least": ("srwm", {"d": 1, "length": 1, "heads": 1, "batch": 1}, {}),
    "srwm-ragged": ("srwm", {"d": 5, "d_out": 19, "length": 65, "heads": 7}, {"writes": "yb"}),
    "srwm-narrow": ("srwm", {"d": 33, "d_out": 2, "gates": 1}, {"writes": "qk"}),
    "srwm-wide": ("srwm", {"d": 16, "d_out": 49, "length": 35, "heads": 5}, {}),
    "srwm-many": ("srwm", {"d": 8, "batch": 131, "length": 3}, {}),
    "srwm-largest": ("srwm", {"d": 64, "d_out": 193, "length": 3}, {}),
    # The Pallas kernels undo a mild shrinking, and rebuild the matrix after a strong one.
    "srwm-bounded": ("srwm", {"d": 16, "length": 66, "heads": 1}, {"radius": 12.0}),
    "srwm-tight": ("srwm", {"d": 5, "d_out": 19, "length": 19}, {"radius": 0.2}),
    "srwm-bounded-one-gate": ("srwm", {"gates": 1, "per_example": True}, {"radius": 1.0}),
    # Unit heads grow fastest, which is the hardest case for undoing writes.
    "srwm-unit": ("srwm", {"d": 16, "length": 130, "heads": 2}, {"unit_heads": 2}),
    "srwm-mixed": ("srwm", {"d": 5, "d_out": 19, "length": 70}, {"unit_heads": 1, "radius": 4.0}),
    "delta-long": ("delta_rule", {"d": 16, "length": 130}, {}),
    "delta-least": ("delta_rule", {"d": 1, "length": 1, "heads": 1, "batch": 1}, {}),
    "delta-ragged": ("delta_rule", {"d": 5, "d_out": 19, "length": 65, "heads": 7}, {}),
    "delta-narrow": ("delta_rule", {"d": 70, "d_out": 3, "length": 35, "heads": 5}, {}),
    "delta-many": ("delta_rule", {"d": 8, "batch": 131, "length": 3}, {}),
    "delta-largest": ("delta_rule", {"d": 256, "length": 3}, {}),
    "gated-long": (GATED[0], {"d": 64, "length": 260, "heads": 1}, {}),
    "channel-ragged": (GATED[1], {"d": 21, "d_out": 35, "length": 65}, {}),
}
# An operator with no cases of its own gets these.
for name in sorted(OPERATORS.keys() - {operator for operator, *_ in AWKWARD.values()}):
    AWKWARD[f"{name}-long"] = (name, {"d": 16, "length": 130}, {})
    AWKWARD[f"{name}-ragged"] = (name, {"d": 5, "d_out": 19, "length": 65, "heads": 7}, {})
# Each case runs with resets and a state, and bare, with neither. `make test` takes these.
QUICK = {(x, False) for x in ("srwm-ragged", "srwm-bounded", "delta-ragged", "channel-ragged")}
QUICK |= {("srwm-one-gate", True), ("delta-long", True), ("srwm-mixed", False)}
# Without resets a Pallas kernel differs by its rule, and not by its sizes.
BARE_IN_PALLAS = {
    "srwm-long",
    "srwm-bounded",
    "srwm-unit",
    "delta-long",
    "gated-long",
    "channel-ragged",
}


@functools.cache
def awkward_case(case, bare):
    """An operator with its options bound, its arguments, and both passes of `scan` in float64."""
    operator, sizes, options = AWKWARD[case]
    arguments = operands(operator, **sizes)[: -1 if bare else None]
    options = options | {name: sizes[name] for name in sizes.keys() & {"gates"}}
    if not bare:
        reset = np.random.default_rng(0).random(arguments[0].shape[:2]) < 0.03
        # At the ends, twice running, and on both sides of each kernel's snapshots.
        times = [t for t in (0, 17, 18, 21, 22, 25, 26, 31, 32, 63, 64, -1) if t < reset.shape[1]]
        reset[1:2, times] = True
        options["reset"] = reset
    function = functools.partial(public(operator), **options)
    with jax.enable_x64():
        wide = [x.astype(np.float64) for x in arguments]
        expected = both_passes(functools.partial(function, implementation="scan"), wide)
    return function, arguments, jax.device_get(expected)


def awkward_rows():
    for case, (operator, *_) in AWKWARD.items():
        for bare, name in itertools.product((False, True), every_instruction_set(operator)):
            if not bare or name not in PALLAS or case in BARE_IN_PALLAS:
                yield case, bare, name


@marks.cases(
    "case bare name",
    awkward_rows(),
    quick=lambda case, bare, name: (case, bare) in QUICK and name not in PALLAS,
)
def test_kernels_match_float64_at_awkward_sizes(use, case, bare, name):
    function, arguments, expected = awkward_case(case, bare)
    actual = both_passes(functools.partial(function, **use(name)), arguments)
    if case == "srwm-least":  # Its softmaxes are constant, so a zero gradient is all rounding.
        chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-3)
    else:
        assert_close(actual, expected)


@cases(
    "gates writes name",
    # The awkward sizes hold the kernels to `scan` under other choices.
    [(*rule, "scan") for rule in [(1, "yqkb"), (4, "k"), (4, "yb"), (1, "q")]]
    + [(4, "", name) for name in ["scan", *implementations("srwm")]],
)
def test_gates_and_writes_follow_the_equations(use, name, gates, writes):
    x, w0, _ = operands("srwm", batch=1, heads=1, d=3, d_out=2, gates=gates)
    w, expected = w0[0].astype(np.float64), []
    columns = np.split(np.arange(w.shape[1]), [2, 5, 8])
    for row in x[0, :, 0]:
        y, q, k, b = (row @ w[:, block] for block in columns)
        q, k = np.exp(q) / np.exp(q).sum(), np.exp(k) / np.exp(k).sum()
        expected.append(y)
        for s, block in enumerate(columns):
            if "yqkb"[s] in writes:
                w[:, block] += np.outer(k, (q - k) @ w[:, block]) / (1 + np.exp(-b[s % gates]))
    y, offset = ops.srwm(x, w0, gates=gates, writes=writes, **use(name))
    assert_close([y[0, :, 0], offset[0, 0]], [np.array(expected), w - w0[0]], 1e-5)


@every_implementation("scan", fast=False)
def test_a_state_continues_a_sequence_and_a_reset_begins_one(use, name, operator):
    *arguments, state = operands(operator, length=6)
    function = functools.partial(public(operator), **use(name))

    def part(steps):
        return [x[:, steps] if x.shape[:2] == (2, 6) else x for x in arguments]

    whole, last = function(*arguments, state)
    _, middle = function(*part(slice(0, 3)), state)
    assert_close(function(*part(slice(3, 6)), middle), (whole[:, 3:], last))

    reset = np.zeros((2, 6), bool)
    reset[0, 3] = True
    y, after_reset = function(*arguments, state, reset=reset)
    fresh, fresh_state = function(*part(slice(3, 6)))
    assert_close((y[0, 3:], after_reset[0]), (fresh[0], fresh_state[0]))
    assert_close((y[0, :3], y[1]), (whole[0, :3], whole[1]))


@cases(
    "operator axes name",
    [
        (operator, axes, name)
        for operator, axes in [
            ("srwm", (None, 0, None)),
            *(
                (o, ((0, None) * 9)[: len(x.inputs) + 1])
                for o, x in OPERATORS.items()
                if o not in GATED
            ),
        ]
        for name in implementations(operator)
    ],
)
def test_vmap_is_a_loop(use, name, operator, axes):
    # The CPU kernel has most to get wrong with more heads than tasks; interpreters are slow there.
    heads, length = (2, 34) if name in PALLAS else (100, 66)
    single = operands(operator, batch=3, heads=heads, length=length, d=2)
    stacked = [
        x if a is None else np.stack([x, x[::-1]]) for x, a in zip(single, axes, strict=True)
    ]
    reset = np.random.default_rng(0).random((3, length)) < 0.1
    function = functools.partial(public(operator), reset=reset)

    def loop(*arguments):
        pick = [
            [x if a is None else x[i] for x, a in zip(arguments, axes, strict=True)] for i in (0, 1)
        ]
        results = [function(*chosen, implementation="scan") for chosen in pick]
        return jax.tree.map(lambda *xs: jnp.stack(xs), *results)

    mapped = jax.vmap(functools.partial(function, **use(name)), axes)
    assert_close(both_passes(mapped, stacked), both_passes(loop, stacked))


@every_implementation("scan", "auto")
def test_shard_map_changes_nothing(use, name, operator):
    arguments, options = operands(operator, batch=4)[:-1], use(name, strict=False)
    reset = np.array([[False, False, True, False, False]])

    def function(x, *rest):
        return public(operator)(x, *rest, reset=reset.repeat(len(x), 0), **options)

    split = PartitionSpec(mesh.AXIS)
    shapes = OPERATORS[operator].inputs.values()
    specs = tuple(split if shape.startswith("B ") else PartitionSpec() for shape in shapes)
    sharded = jax.shard_map(function, mesh=mesh.data_mesh(), in_specs=specs, out_specs=split)
    assert_close(both_passes(sharded, arguments), both_passes(function, arguments))


@every_implementation()
def test_layers_may_be_scanned_and_rematerialised(use, name, operator):
    def stack(name, x, *rest):
        function = functools.partial(
            public(operator), reset=np.eye(2, 5, 1, bool), **use(name, strict=False)
        )
        layer = jax.checkpoint(lambda x, _: (jnp.tanh(function(x, *rest)[0]), None))
        return jax.lax.scan(layer, x, length=2)[:1]

    actual, expected = (
        both_passes(functools.partial(stack, n), operands(operator)) for n in (name, "scan")
    )
    assert_close(actual, expected)


@every_implementation("auto", fast=False)
def test_gradients_flow_from_the_state_alone(use, name, operator):
    def gradients(name):
        function = functools.partial(public(operator), **use(name))
        return both_passes(lambda *xs: function(*xs)[1:], operands(operator))

    assert_close(gradients(name), gradients("scan"))


@every_implementation("auto", fast=False)
def test_bfloat16_inputs_keep_a_float32_state(use, name, operator):
    rounded = [jnp.asarray(x, jnp.bfloat16) for x in operands(operator)]
    function = functools.partial(public(operator), **use(name))
    (y, state), gradients = both_passes(function, rounded)
    chex.assert_type(
        [y, state, *gradients], [jnp.bfloat16, jnp.float32, *[jnp.bfloat16] * len(rounded)]
    )
    exact_y, exact_state = function(*(x.astype(jnp.float32) for x in rounded))
    assert_close(state, exact_state, 1e-6)
    assert_close(y, exact_y, 1e-2)


@every_implementation("auto")
def test_an_empty_sequence_returns_its_state(use, name, operator):
    arguments = operands(operator, length=0)
    y, state = public(operator)(*arguments, **use(name))
    chex.assert_shape(y, (2, 0, 3, 4))
    assert_close(state, arguments[-1])


@cases("name", [*CPU_KERNELS, *PALLAS])
def test_huge_logits_saturate_and_nan_stays_in_its_head(use, name):
    x, w0, _ = operands("srwm", d=16, length=2)
    x = 1e4 * x
    assert_close(ops.srwm(x, w0, **use(name)), ops.srwm(x, w0, implementation="scan"))
    x[0, 0, 1, 0] = np.nan
    _, state = ops.srwm(x, w0, **use(name))
    np.testing.assert_array_equal(np.isnan(state).any((2, 3)), [[0, 1, 0], [0, 0, 0]])


@cases("beta name", [(0.999, "chunked"), *((1.0, x) for x in implementations("delta_rule"))])
def test_repeated_keys_and_full_writes_stay_accurate(use, name, beta):
    length = 70 if name in PALLAS else 1024
    q, k, v, _, _ = operands("delta_rule", batch=1, length=length, heads=2, d=64)
    k[:, :, 0] = k[:, :1, 0]
    k[:, :, 1] = k[:, np.arange(length) % 3, 1]
    arguments = q, k, v, np.full(k.shape[:3], beta, np.float32)
    function, scan = (functools.partial(ops.delta_rule, **use(n)) for n in (name, "scan"))
    assert max(bench.check_parity(function, scan, arguments).values()) < 2e-5


@cases("operator name", [(o, n) for o in GATED for n in ["scan", *implementations(o)]])
def test_strong_decays_stay_accurate(use, name, operator):
    q, k, v, beta, log_decay, state = operands(operator, batch=3, length=40, heads=1, d=16)
    log_decay[0] = -30
    log_decay[1] = np.where(normal(5, *log_decay[1].shape) > 1, -30, log_decay[1])
    log_decay[2, [5, 6, 33]] = -np.inf
    arguments = q, k, v, beta, log_decay, state
    function, scan = (functools.partial(public(operator), **use(n)) for n in (name, "scan"))
    assert max(bench.check_parity(function, scan, arguments).values()) < 2e-5
    # Alone, the gradient of the log decay is near 1e-13, and must not be lost in rounding.
    assert max(bench.check_parity(function, scan, [x[:1] for x in arguments]).values()) < 1e-4


@cases(
    "operator options name",
    [
        (operator, options, name)
        for operator, options in [("srwm", {}), ("srwm", {"radius": 0.5}), (GATED[1], {})]
        for name in ["scan", *implementations(operator)]
    ],
)
def test_a_padded_row_is_the_row_alone(use, name, operator, options):
    arguments = operands(operator, batch=3, length=19, heads=2)
    timed = [x.shape[:2] == (3, 19) for x in arguments]
    mask, reset = np.zeros((3, 19), bool), np.zeros((3, 19), bool)
    mask[0, [1, 2, 5, 16, 17]] = reset[2, 7] = True
    for x in itertools.compress(arguments, timed):
        x[~mask] = np.nan
    function = functools.partial(public(operator), **options)
    padded = functools.partial(function, mask=mask, reset=reset, **use(name))

    def alone(*arguments):
        row = [x[:1, mask[0]] if t else x for x, t in zip(arguments[:-1], timed, strict=False)]
        y, last = function(*row, arguments[-1][:1], implementation="scan")
        y = jnp.zeros((3, 19, *y.shape[2:])).at[0, mask[0]].set(y[0])
        return y, jnp.concatenate([last, arguments[-1][1:2], 0 * last])

    (y, last), gradients = actual = both_passes(padded, arguments)
    assert_close(actual, both_passes(alone, arguments))
    np.testing.assert_array_equal(last[1], arguments[-1][1])
    assert not any(x[~mask].any() for x in (y, *itertools.compress(gradients, timed)))


@every_implementation("scan")
def test_nothing_crosses_a_reset(use, name, operator):
    clean, reset = operands(operator, length=9), np.eye(2, 9, 4, bool)
    timed = [x.shape[:2] == (2, 9) for x in clean]
    function = functools.partial(public(operator), reset=reset, **use(name))

    @jax.jit
    def after(arguments):
        (y, last), gradients = both_passes(function, arguments)
        return last, [(x[0, 4:], x[1]) for x in (y, *itertools.compress(gradients, timed))]

    for poison in (np.nan, 1e30):
        dirty = [x.copy() for x in clean]
        for x in itertools.compress(dirty, timed):
            x[0, 2] = poison
        assert_close(after(dirty), after(clean))


@cases(
    "operator name",
    [(o, x.name) for o in ("srwm", GATED[0]) for x in OPERATORS[o].implementations if x.platform],
)
def test_a_kernel_refuses_a_second_derivative(use, name, operator):
    x, *rest = operands(operator)

    def loss(x):
        return jnp.square(public(operator)(x, *rest, **use(name))[0]).sum()

    for twice in (jax.hessian(loss), jax.grad(lambda x: jax.grad(loss)(x).sum())):
        with pytest.raises(InputError, match='implementation="scan"'):
            jax.eval_shape(twice, x)


@marks.cases(
    "operator name",
    [(o, name) for o in OPERATORS for name in plain_jax(o)],
    quick=lambda *row: row == ("delta_rule", "chunked"),
)
def test_plain_jax_has_higher_derivatives(operator, name):
    function = functools.partial(public(operator), implementation=name)
    with jax.enable_x64():
        arguments = [x.astype(np.float64) for x in operands(operator, 1, 3, 1, 2)]
        check_grads(function, arguments, order=2, modes=["rev"])
        check_grads(function, arguments, order=1, modes=["fwd"])


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_unit_key_stores_its_value(self):
        k, v = np.eye(3, dtype=np.float32)[None, :, None], normal(0, 1, 3, 1, 5)
        y, f = self.variant(ops.delta_rule)(k, k, v, np.ones((1, 3, 1), np.float32))
        assert_close((y, f[0, 0]), (v, v[0, :, 0]))

    @chex.variants(with_jit=True, without_jit=True)
    def test_zero_is_a_fixed_point_of_the_srwm(self):
        y, offset = self.variant(ops.srwm)(normal(0, 2, 5, 3, 4), np.zeros((3, 4, 18), np.float32))
        chex.assert_shape([y, offset], [(2, 5, 3, 6), (2, 3, 4, 18)])
        assert not y.any()
        assert not offset.any()

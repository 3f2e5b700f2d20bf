"""Every platform's products against the plain equations, in values and gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import ops
from srwm_smt.ops import devices, fused_attention, parity, products
from srwm_smt.ops.verification import verify_kernels
from srwm_smt.training import mesh
from tests import cards, marks
from tests.helpers import assert_close, normal


def with_gradients(function, *arguments):
    def both(*arguments):
        y, back = jax.vjp(function, *arguments)
        return y, back(jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype))

    return jax.jit(both)(*arguments)


def plain_attention(q, k, v, visible):
    scores = jnp.einsum("bqhd,blhd->bhql", q, k) / q.shape[-1] ** 0.5
    return jnp.einsum("bhql,blhd->bqhd", jax.nn.softmax(scores, where=visible[:, None]), v)


@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(30, 3, 5), (30, 5, 3), (2, 256, 256)])
def test_dense(rows, inputs, outputs):
    arguments = normal(0, 2, rows, inputs), normal(1, inputs, outputs)
    assert_close(with_gradients(products.dense, *arguments), with_gradients(jnp.dot, *arguments))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("queries", "masked", "causal"),
    [(7, False, True), (3, False, True), (7, True, True), (3, True, False)],
)
def test_attention(monkeypatch, platform, queries, masked, causal):
    monkeypatch.setattr(devices, "default_platform", lambda: platform)
    arguments = normal(0, 2, queries, 3, 4), normal(1, 2, 7, 3, 4), normal(2, 2, 7, 3, 4)
    keys = np.arange(7) != np.array([2, 5])[:, None, None] if masked else None
    visible = np.tri(7, dtype=bool)[None, -queries:] | (not causal)
    visible = visible if keys is None else visible & keys
    assert_close(
        with_gradients(
            lambda *x: products.attention(*x, keys, causal=causal, fuse=True), *arguments
        ),
        with_gradients(lambda *x: plain_attention(*x, visible), *arguments),
    )


def case(queries, keys, masked, causal, *, size=8, dtype=jnp.bfloat16, fuse=True):
    """Our attention, the plain one, and arguments for both."""
    q, k, v = (normal(i, 2, n, 3, size).astype(dtype) for i, n in enumerate((queries, keys, keys)))
    q, k = q + 1, k - 1  # Scores below 0, so that a key of padding would outweigh the others.
    shown = jnp.arange(keys) % np.array([3, 5])[:, None, None] != 1
    earlier = np.tri(keys, dtype=bool)[None, -queries:] | (not causal)

    def ours(q, k, v, shown):
        return products.attention(q, k, v, shown if masked else None, causal=causal, fuse=fuse)

    def plain(q, k, v, shown):
        floats = (x.astype(jnp.float32) for x in (q, k, v))
        return plain_attention(*floats, earlier & (shown | (not masked)))

    return ours, plain, (q, k, v, shown)


def in_float32(q, k, v, implementation=None, attend=jax.nn.dot_product_attention, **options):
    """XLA's attention stands in for cuDNN's, in float32, which any CPU can compute."""
    return attend(*(x.astype(jnp.float32) for x in (q, k, v)), **options).astype(q.dtype)


def both_passes(attend, q, k, v, shown):
    return with_gradients(lambda *x: attend(*x, shown), q, k, v)


def mapped(axes):
    """Both passes through a `vmap` over these axes of q, k, v and the mask."""

    def run(attend, *arguments):
        stacked = (
            x if axis is None else jnp.stack([x, x[::-1]], axis)
            for x, axis in zip(arguments, axes, strict=True)
        )
        return both_passes(jax.vmap(jax.jit(attend), axes), *stacked)

    return run


def each_gradient(attend, q, k, v, shown):
    """A `vmap` inside another, and one over the backward pass alone."""
    jacobian = jax.jacrev(lambda q: attend(q, k, v, shown)[:, -1, 0, 0])
    return jax.vmap(jacobian)(jnp.stack([q, -q]))


USES = {
    "the paper's decoder": ((79, 79, False, True), both_passes),
    "odd, with no mask": ((65, 65, False, False), both_passes),
    "odd keys": ((4, 65, True, False), both_passes),
    "one query": ((1, 66, False, True), both_passes),
    "vmap of all": ((66, 66, True, False), mapped((0, 0, 0, 0))),
    "vmap of the mask": ((65, 65, True, True), mapped((None, None, None, 0))),
    "vmap of inner axes": ((65, 65, False, True), mapped((2, None, 1, None))),
    "vmap of jacrev": ((3, 64, True, False), each_gradient),
}


@marks.cases("name", cards.CARDS, quick=lambda name: name == "A100")
def test_every_use_of_attention_lowers(name):
    with cards.as_if(name) as card:
        for use, (shape, run) in USES.items():
            ours, _, arguments = case(*shape)
            text = card.lower(functools.partial(run, ours), *arguments).as_text()
            assert (cards.CUDNN_CALL in text) == (name in ("A100", "H100")), use


@marks.cases(
    "name use",
    [*(("A100", use) for use in USES), ("T4", "the paper's decoder")],
    quick=lambda name, use: use == "vmap of the mask",
)
def test_padding_and_folding_keep_the_values(monkeypatch, name, use):
    monkeypatch.setattr(jax.nn, "dot_product_attention", in_float32)
    shape, run = USES[use]
    ours, plain, arguments = case(*shape)
    with cards.as_if(name):
        found, expected = (jax.jit(functools.partial(run, f))(*arguments) for f in (ours, plain))
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert x.dtype == jnp.bfloat16
        x, y = np.float32(x), np.float32(y)
        assert np.linalg.norm(x - y) < 0.02 * np.linalg.norm(y)


@pytest.mark.parametrize(
    "change", [{"keys": 16}, {"dtype": jnp.float32}, {"size": 12}, {"size": 136}, {"fuse": False}]
)
def test_cudnn_is_asked_only_within_its_limits(change):
    ours, _, arguments = case(
        **{"queries": 4, "keys": 64, "masked": True, "causal": False} | change
    )
    with cards.as_if("A100") as card:
        assert cards.CUDNN_CALL not in card.lower(ours, *arguments).as_text()


@pytest.mark.parametrize("use", ["vmap of all", "vmap of jacrev"])
def test_cudnn_gets_no_batch_or_length_on_which_it_fails(monkeypatch, use):
    seen = []

    def stand_in(q, k, v, implementation, **options):
        seen.append((len(q), k.shape[1]))
        return in_float32(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(fused_attention, "_LARGEST_BATCH", 3)
    ours, plain, arguments = case(3, 64, True, False)
    with cards.as_if("H100"):
        found, expected = (
            jax.jit(functools.partial(USES[use][1], f))(*arguments) for f in (ours, plain)
        )
    assert max(seen) == (3, 128)
    assert {keys for _, keys in seen} == {128}
    assert_close(found, expected, 0.05)


@pytest.mark.parametrize("error", [0, 1])
def test_the_check_before_training_turns_off_a_faulty_cudnn(monkeypatch, recwarn, error):
    def stand_in(q, k, v, implementation=None, **options):
        return in_float32(q, k, v, **options) + error * (implementation == "cudnn")

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    monkeypatch.setattr(fused_attention, "failed", set())
    ours, plain, arguments = case(4, 66, True, False)
    with cards.as_if("A100"):
        verify_kernels(ours, *arguments)
        assert_close(jax.jit(ours)(*arguments), plain(*arguments), 0.05)
    assert sum("Attention falls back" in str(x.message) for x in recwarn) == error


@marks.cases("check_vma", [False, True], quick=bool)
def test_cudnn_serves_inside_shard_map_and_not_where_xla_splits(check_vma):
    ours, _, arguments = case(65, 65, True, False)
    rows = jax.NamedSharding(mesh.data_mesh(), jax.P(mesh.AXIS))
    arguments, run = jax.device_put(arguments, rows), functools.partial(both_passes, ours)
    specs = {"in_specs": rows.spec, "out_specs": rows.spec, "check_vma": check_vma}

    def gradient(*arguments):
        return jax.grad(lambda q: ours(q, *arguments[1:]).sum())(arguments[0])

    with cards.as_if("H100") as card:
        by_hand = jax.shard_map(gradient, mesh=rows.mesh, **specs)
        assert cards.CUDNN_CALL in card.lower(by_hand, *arguments).as_text()
        assert cards.CUDNN_CALL not in card.lower(run, *arguments).as_text()
        absent = jax.NamedSharding(card.mesh(2), rows.spec)
        shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=absent) for x in arguments)
        with jax.sharding.use_abstract_mesh(absent.mesh):
            lowered = card.lower(jax.shard_map(gradient, **specs), *shapes)
        assert cards.CUDNN_CALL in lowered.as_text()


@pytest.mark.parametrize(
    ("name", "implementation", "error"),
    [("A100", "cudnn", "Unsupported sequence length"), ("T4", "xla", "bfloat16 product")],
)
def test_the_cards_refuse_what_real_ones_do(name, implementation, error):
    def loss(x):
        return jax.nn.dot_product_attention(x, x, x, implementation=implementation).sum()

    with cards.as_if(name) as card, pytest.raises(NotImplementedError, match=error):
        card.lower(jax.grad(loss), jnp.zeros((1, 79, 1, 8), jnp.bfloat16))


@pytest.mark.parametrize("name", cards.CARDS)
def test_the_operators_see_the_card(name):
    arguments = parity.random_inputs("srwm", 2, 8, 2, 16)
    with cards.as_if(name) as card:
        text = card.lower(ops.srwm, *arguments).as_text()
    assert bool(cards.KERNEL_CALL.search(text)) == (name != "T4")

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from srwm_smt import load_config
from srwm_smt.environments.interface import Frame
from srwm_smt.rl import impala
from tests.helpers import assert_close, golden, normal


def golden_inputs():
    g = {name: x.swapaxes(0, 1) if x.ndim > 1 else x for name, x in golden("vtrace").items()}
    values = np.concatenate([g["values"], g["bootstrap_value"][:, None]], 1)
    # A reward or a done arrives with the frame after its action.
    rewards, elapsed = (np.pad(x, ((0, 0), (1, 0))) for x in (g["rewards_raw"], 1 - g["done"]))
    unroll = impala.Unroll(Frame(None, rewards, elapsed), g["actions"], g["behavior_logits"], ())
    return g, values, unroll


class VTraceTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_targets_and_advantages_are_the_authors(self):
        g, values, _ = golden_inputs()
        with jax.enable_x64():
            found = self.variant(impala.vtrace)(g["log_rhos"], g["rewards"], g["discounts"], values)
        chex.assert_shape(found, (4, 12))
        assert_close(found, (g["vs"], g["pg_advantages"]), 1e-10)


def test_the_loss_and_its_gradients_are_the_authors():
    g, values, unroll = golden_inputs()
    train = load_config("rl/procgen_easy:paper").train

    def loss(logits, values):
        parts = impala.terms(logits, values, unroll, train.discount)
        return impala.total(parts, train.value_weight, train.entropy_weight), parts

    with jax.enable_x64():
        both = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
        (total, parts), (d_logits, d_values) = jax.device_get(both(g["target_logits"], values))
    found = {
        "total_loss": total,
        "pg_loss": parts["policy_loss"].sum(),
        "baseline_loss": 0.25 * parts["value_loss"].sum(),
        "entropy_loss": -0.01 * parts["entropy"].sum(),
        "grad_target_logits": d_logits,
        "grad_values": d_values[:, :-1],
    }
    assert_close(found, {name: g[name] for name in found}, 1e-10)
    assert not d_values[:, -1].any()


@pytest.mark.parametrize("size", [1e-3, 100.0])
def test_rmsprop_is_pytorchs_after_clipping_the_whole_gradient(size):
    rate = optax.constant_schedule(0.5)
    optimizer = impala.optimizer(rate, name="rmsprop", eps=0.01, weight_decay=0.0, clip_norm=40.0)
    params = {"a/x": jnp.zeros(3), "b/x": jnp.zeros(3)}
    state, squares = optimizer.init(params), 0
    for step in range(3):
        gradient = size * normal(step, 2, 3)
        updates, state = optimizer.update(dict(zip(params, gradient, strict=True)), state, params)
        gradient = gradient * min(1, 40 / np.linalg.norm(gradient))
        squares = 0.99 * squares + 0.01 * gradient**2
        assert_close(np.stack(list(updates.values())), -0.5 * gradient / (squares**0.5 + 0.01))

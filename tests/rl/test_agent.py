import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from srwm_smt import load_config
from srwm_smt.environments.interface import Spec
from srwm_smt.rl.actor import Actor
from srwm_smt.rl.agent import Agent
from srwm_smt.rl.encoders import PictureEncoder
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.training import parameters
from tests.helpers import assert_close, normal

SHORT = {"env.least_delay": 2, "env.most_delay": 7}


def experiment(**changes):
    return RLExperiment(load_config("rl/recall:smoke", SHORT | changes))


def unrolls(found, count, length=6):
    environments = found.suite.start(["recall"] * 4, (0, 0), np.random.SeedSequence(0))
    actor = Actor(environments, found.policy, np.random.default_rng(0))
    return [actor.play(found.initial_params, length).unroll for _ in range(count)]


def replay(found, frames, state=None):
    call = jax.jit(lambda params, frames, state: found.deployed(params)(*frames, state)[0])
    return call(found.initial_params, frames, state)


# The authors' self-referential layers each hold a LayerNorm that they never call.
@pytest.mark.parametrize(
    ("core", "published", "unused"),
    [
        ("feedforward", 626_272, 0),
        ("lstm", 1_153_616, 0),
        ("fake_sr", 958_544, 512),
        ("deltanet", 1_054_800, 0),
        ("srwm", 967_760, 512),
        ("sr_deltanet", 976_208, 512),
    ],
)
def test_parameter_counts_are_the_papers(core, published, unused):
    config = load_config("rl/procgen_easy:paper", {"core.name": core})
    agent = nnx.eval_shape(lambda: Agent(config, Spec((64, 64, 3), 15), nnx.Rngs(0)))
    assert parameters.count(agent) == published - unused


@pytest.mark.parametrize(("blocks", "patch", "standardize"), [(2, 1, False), (0, 2, True)])
def test_the_picture_encoder_follows_its_equations(blocks, patch, standardize):
    options = {"channels": 4, "blocks": blocks, "patch": patch, "standardize": standardize}
    net = PictureEncoder((19, 36, 3), 8, **options, dtype=jnp.float32, rngs=nnx.Rngs(0))
    pictures = np.random.default_rng(0).integers(256, size=(3, 19, 36, 3), dtype=np.uint8)
    even = np.pad(pictures, ((0, 0), (0, patch - 1), (0, 0), (0, 0))) / np.float32(255)
    inputs = np.concatenate([even[:, i::patch, j::patch] for i, j in np.ndindex(patch, patch)], -1)

    def scaled(h, axes):
        return jax.nn.standardize(h, axes, epsilon=1e-5) if standardize else h

    def conv(layer, x):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, layer.kernel[...], (1, 1), "SAME", None, None, layout)
        return y + layer.bias[...]

    def plain(net):
        h = 4 * (inputs - inputs.mean((1, 2), keepdims=True)) if standardize else inputs
        for stage in net.stages:
            h = nnx.max_pool(conv(stage.entry, h), (3, 3), (2, 2), ((1, 1), (1, 1)))
            for first, second in stage.blocks:
                h += conv(second, jax.nn.relu(conv(first, jax.nn.relu(h))))
        return jax.nn.relu(scaled(net.out(jax.nn.relu(scaled(h, (1, 2))).reshape(3, -1)), -1))

    params, rebuild = parameters.split(net)
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda p, f=f: (f(rebuild(p)) * normal(1, 3, 8)).sum()))(params)
        for f in (lambda net: net(pictures), plain)
    )
    if standardize:  # It cancels the last bias, whose gradient is then rounding error alone.
        for _, gradients in (ours, theirs):
            assert np.abs(gradients.pop("stages/2/entry/bias")).max() < 1e-4
    assert_close(ours, theirs)


OTHER_CORES = ["fake_sr", "deltanet", "sr_deltanet", "transformer"]


@pytest.mark.parametrize(
    "changes",
    [
        *({"core.name": x} for x in ("feedforward", "lstm", "srwm")),
        *(pytest.param({"core.name": x}, marks=pytest.mark.slow) for x in OTHER_CORES),
        {"model.reset_every": 3},
        {"model.truncate": 1},
    ],
    ids=str,
)
def test_the_learner_replays_the_actors_logits(changes):
    found = experiment(**changes)
    played = unrolls(found, 3)
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *played)
    elapsed = whole.frames.elapsed
    assert (elapsed[:, 0] > 0).any(), "an episode must cross into an unroll"
    assert (elapsed[:, 1:-1] == 0).any(), "and one must start inside"
    assert_close(replay(found, whole.frames, whole.state)[:, :-1], whole.logits, 1e-5)
    assert_close(played[1].frames.observation[:, 0], played[0].frames.observation[:, -1], 0)

    forgetful = replay(found, whole.frames)[:, :-1]
    has_memory = changes.get("core.name") not in ("feedforward", "fake_sr")
    assert (np.abs(forgetful - whole.logits).max() > 1e-5) == has_memory


@pytest.mark.parametrize(("every", "reached"), [(0, [1, 2, 3, 4]), (3, [1, 2])])
def test_memory_ends_with_the_episode_and_at_each_periodic_reset(every, reached):
    found = experiment(**{"model.reset_every": every, "core.name": "lstm"})
    observations = np.repeat(normal(0, 1, 7, 5), 2, axis=0)
    observations[1, 1] += 1
    rewards, elapsed = np.zeros((2, 7), np.float32), np.array([[0, 1, 2, 3, 4, 0, 1]] * 2)
    rewards[1, 5] = 1  # The old episode's last.
    logits = replay(found, (observations, rewards, elapsed))
    assert np.flatnonzero(np.abs(logits[0] - logits[1]).max(-1) > 1e-7).tolist() == reached


@pytest.mark.parametrize("truncate", [0, 1])
def test_cutting_the_gradient_at_each_step_leaves_only_wy_to_learn(truncate):
    found = experiment(**{"model.truncate": truncate})
    (unroll,), (phase,) = unrolls(found, 1), found.phases()
    gradient = jax.jit(jax.grad(lambda p: phase.loss(p, unroll, None)[0]))(found.initial_params)
    w0, d = gradient["core/mixers/0/w0"], 8
    assert w0[..., :d].any()
    assert w0[..., d:].any() == (not truncate)


def test_gates_start_again_at_a_periodic_reset():
    found = experiment(**{"model.reset_every": 3})
    frames = np.ones((1, 7, 5), np.float32), np.zeros((1, 7)), np.arange(7)[None]
    gates = np.asarray(found._writes(found.initial_params, frames).gates)
    assert gates.shape == (1, 1, 7, 2, 4)
    assert_close(gates[:, :, 3:], gates[:, :, :4], 1e-6)
    assert np.abs(gates[:, :, 1] - gates[:, :, 0]).max() > 1e-6

"""The networks and losses against the authors' code."""

import re

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from srwm_smt import load_config, smt
from srwm_smt.data.sequences import Sequences
from srwm_smt.smt import objectives
from srwm_smt.smt.model import build_model
from srwm_smt.smt.rollouts import Sequential
from srwm_smt.training import parameters
from tests.helpers import PAPERS_NEEDLE, assert_close, golden
from tests.marks import cases
from tests.tasks.helpers import built

V = golden("smt")
TC, TF, TD, K = (int(V[f"config/{name}"]) for name in ("Tc", "Tf", "Td", "k"))
BATCH = Sequences(V["x"], np.maximum(V["y"], 0), V["x"] >= 0, V["y"] >= 0)

RENAMES = [
    (r"embed\.weight", "embed/embedding"),
    (r"encoder_mem_register\.weight", "registers"),
    (r"^rnn/rnn\.", "rnn/core/updater/transformer/"),
    (r"^rnn/decoder\.", "rnn/core/readout/"),
    (r"layers\.(\d+)\.0\.0\.g", lambda m: f"layers.{m[1]}.1.{SUBLAYERS[int(m[1]) % 2]}_norm.gain"),
    (r"layers\.(\d+)\.1", lambda m: f"blocks/{int(m[1]) // 2}"),
    (r"final_norm\.g", "norm/gain"),
    (r"ff\.0\.0", "up"),
    (r"ff\.2", "down"),
    ("to_q", "query"),
    ("to_k", "key"),
    ("to_v", "value"),
    ("to_out", "out"),
    ("to_logits", "head/linear"),
    ("weight", "kernel"),
    (r"\.", "/"),
]
SUBLAYERS = ("attention", "feedforward")


def symbol_task(symbols):
    return built({"name": "needle", "length": 8, "symbols": symbols})


def converted(prefix):
    """PyTorch's arrays under `prefix`, by our names and in our layout."""
    arrays = {}
    for key, array in V.items():
        name = key.removeprefix(prefix)
        if key.startswith(prefix) and re.match("teacher/|rnn/", name) and "inv_freq" not in name:
            for pattern, replacement in RENAMES:
                name = re.sub(pattern, replacement, name)
            arrays[name] = array.T if name.endswith("kernel") else array
    assert arrays
    return arrays


@pytest.fixture(scope="module")
def reference():
    sizes = {"width": 16, "memory_tokens": 3, "heads": 2, "head_size": 64}
    sizes |= {"encoder_layers": 2, "updater_layers": 2, "decoder_layers": 1, "context": TC}
    config = load_config(PAPERS_NEEDLE, {f"model.{name}": size for name, size in sizes.items()})
    model = build_model(config, symbol_task(10), nnx.Rngs(0))
    initial, rebuild = parameters.split(model)
    params = converted("") | {"rnn/core/empty": np.zeros((3, 16), np.float32)}
    chex.assert_trees_all_equal_shapes(initial, params)
    return params, rebuild


def teacher_memories(teacher, times):
    return teacher.encode(BATCH.inputs, BATCH.input_mask, times=TC - 1 + times)


def flat(memories):
    return memories.reshape(*memories.shape[:-2], -1)


def assert_gradients_match(gradients, prefix):
    expected = converted(f"{prefix}/grad/")
    assert_close({name: gradients[name] for name in expected}, expected)


def test_networks(reference):
    @jax.jit
    def run(params):
        model = reference[1](params)
        memories = teacher_memories(model.teacher, np.arange(2))
        now = memories[:, 0]
        return {
            "smt/m_now": flat(now),
            "smt/m_next": flat(memories[:, 1]),
            "smt/m_next_pred": flat(model.rnn.core.update(now, model.rnn.embed(V["x"][:, TC]))),
            "smt/logits": model.teacher.decode(now, V["x"][:, TC : TC + TF - 1]),
            "padded/m": flat(model.teacher.encode(V["padded/x"], V["padded/x"] >= 0)[:, -1]),
            "bptt/logits": model.rnn(V["x"][:, :TD])[0],
        }

    results = run(reference[0])
    assert_close(results, {name: V[name] for name in results})


def test_smt_loss(reference):
    def loss(params):
        return objectives.smt_loss(
            reference[1](params),
            BATCH,
            jax.random.key(0),
            context=TC,
            future=TF,
            splits=1,
            dynamics_weight=0.1,
            uniformity_weight=0.001,
        )

    (total, parts), gradients = jax.jit(jax.value_and_grad(loss, has_aux=True))(reference[0])
    assert_close(
        [total, parts["decoder_loss"], parts["dynamics_loss"], parts["uniformity_loss"]],
        [V[f"smt/{name}"] for name in ("loss", "loss_decoder", "loss_dyn", "loss_unif")],
    )
    assert_gradients_match(gradients, "smt")


@pytest.mark.parametrize(("prefix", "truncate"), [("dmt_one_step", 1), ("dmt_through_time", None)])
def test_dmt_loss(reference, prefix, truncate):
    def loss(params):
        return objectives.dmt_loss(
            reference[1](params),
            BATCH.take(slice(TC + TD - 1)),
            jax.random.key(0),
            rollout=Sequential(),
            context=TC,
            label_every=K,
            truncate=truncate,
            dynamics_weight=10.0,
        )

    gradients, parts = jax.jit(jax.grad(loss, has_aux=True))(reference[0])
    assert_close(
        [parts["dynamics_loss"], parts["readout_loss"]],
        [V[f"{prefix}/loss_dyn"], V[f"{prefix}/loss_readout"]],
    )
    assert_gradients_match(gradients, prefix)
    assert not any(g.any() for name, g in gradients.items() if name.startswith("teacher/"))


@pytest.mark.parametrize(("prefix", "truncate"), [("dmt_one_step", 1), ("dmt_through_time", None)])
def test_the_plain_rollout_loss(reference, prefix, truncate):
    def loss(params):
        model = reference[1](params)
        labels = teacher_memories(model.teacher, np.arange(TD))
        start, inputs = jax.lax.stop_gradient(labels[:, 0]), V["x"][:, TC : TC + TD - 1]
        options = {"truncate": truncate, "mask": np.arange(1, TD) % K == 0}
        x = model.rnn.embed(inputs)
        found = smt.rollout_loss(model.rnn.core.update, start, x, labels[:, 1:], **options)
        return found * (1 - 1 / len(range(0, TD, K)))  # The authors count m_0, with no error.

    value, gradients = jax.jit(jax.value_and_grad(loss))(reference[0])
    assert_close(value, V[f"{prefix}/loss_dyn"])
    expected = {k: x / 10 for k, x in converted(f"{prefix}/grad/").items() if "embed" in k}
    assert expected
    assert_close({name: gradients[name] for name in expected}, expected)


def test_dmt_memories(reference):
    model = reference[1](reference[0])
    labels = teacher_memories(model.teacher, np.arange(0, TD, K))
    inputs = model.rnn.embed(V["x"][:, TC : TC + TD - 1])
    reached, _ = model.rnn.core.memories(inputs, labels[:, 0])
    assert_close(flat(labels), V["dmt_one_step/z_enc"])
    assert_close(flat(reached[:, K - 1 :: K]), V["dmt_one_step/z_rnn"][:, 1:])


def test_bptt_loss(reference):
    model, batch = reference[1](reference[0]), BATCH.take(slice(TD))
    options = {"rollout": Sequential(), "truncate": None}
    loss, _ = jax.jit(lambda key: objectives.bptt_loss(model, batch, key, **options))(
        jax.random.key(0)
    )
    assert_close(loss, V["bptt/loss"])


@cases(
    "name vocabulary",
    [("text", 256), ("mnist", 256), ("sketchy", 16), ("needle", 17)],
    quick=lambda name, vocabulary: name == "text",
)
def test_the_paper_variants_have_the_papers_parameter_counts(name, vocabulary):
    config = load_config(f"smt/{name}:paper")
    task = built(config.task)
    shapes = jax.eval_shape(lambda: parameters.split(build_model(config, task, nnx.Rngs(0)))[0])

    def count(prefix):
        return sum(x.size for name, x in shapes.items() if name.startswith(prefix))

    fewer = (256 - vocabulary) * (2 * 256 + 1)  # An embedding, and a head with its bias.
    assert count("teacher/") == 12_740_352 - fewer
    assert count("rnn/") - count("rnn/core/empty") == 12_736_256 - fewer

"""What the test vectors leave open: several splits, the empty memory, evaluation, sampling."""

import collections
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec

from srwm_smt import load_config, smt
from srwm_smt.data.sequences import Sequences, cut_windows
from srwm_smt.smt import evaluation, objectives
from srwm_smt.smt.experiment import SMTExperiment
from srwm_smt.smt.generation import generate
from srwm_smt.smt.heads import GaussianHead, TokenHead
from srwm_smt.training import mesh
from tests.helpers import PAPERS_NEEDLE, TINY, assert_close, normal

CONTEXT, FUTURE, LENGTH = 3, 4, 6
KEY = jax.random.key(0)
SMT = {"context": CONTEXT, "future": FUTURE, "dynamics_weight": 0.1, "uniformity_weight": 0.5}


@pytest.fixture(scope="module")
def experiment():
    return SMTExperiment(load_config(PAPERS_NEEDLE, TINY | {"model.context": CONTEXT}), Path())


@pytest.fixture(scope="module")
def model(experiment):
    return experiment.model(experiment.initial_params)


@pytest.fixture(scope="module")
def sequences():
    inputs, targets = np.random.default_rng(0).integers(0, 17, (2, 4, LENGTH))
    real = np.arange(LENGTH) < np.array([6, 6, 4, 5])[:, None]
    return Sequences(inputs, targets, real, real & (inputs % 3 > 0))


def from_the_start(sequences, window):
    return cut_windows(np.random.default_rng(0), sequences, np.ones(4, bool), window)


@jax.jit
def encode(model, inputs, t):
    """m_t of one sequence, from the definition."""
    positions = t + np.arange(1 - CONTEXT, 1)
    return model.teacher.encode_embedded(model.teacher.embed(inputs[positions]), positions >= 0)


@jax.jit
def update(model, memory, x):
    return model.rnn.core.update(memory, model.rnn.embed(x))


@jax.jit
def read(model, memory):
    return jax.nn.log_softmax(model.rnn.head(model.rnn.core.read(memory)))


def test_all_splits_is_the_mean_over_every_transition_and_target(model, sequences):
    decode = jax.jit(lambda m, future: jax.nn.log_softmax(model.teacher.decode(m, future)))
    errors, surprises = [], []
    for inputs, targets, real, asked in zip(*sequences, strict=True):
        before = model.rnn.core.empty_memory()
        for t in range(real.sum()):
            memory = encode(model, inputs, t)
            errors.append(np.square(update(model, before, inputs[t]) - memory).mean())
            ahead = decode(memory, np.pad(inputs, (0, FUTURE))[t + 1 : t + FUTURE])
            future = [u for u in range(t, min(t + FUTURE, LENGTH)) if asked[u]]
            surprises += [-ahead[u - t, targets[u]] for u in future]
            before = memory
    batch = from_the_start(sequences, objectives.smt_window(CONTEXT, FUTURE, LENGTH + 1))
    _, parts = jax.jit(functools.partial(objectives.smt_loss, splits=LENGTH + 1, **SMT))(
        model, batch, KEY
    )
    expected = [np.mean(errors), np.mean(surprises)]
    assert_close([parts["dynamics_loss"], parts["decoder_loss"]], expected, 1e-5)


def test_noise_reaches_the_updaters_input_and_not_its_label(model, sequences, monkeypatch):
    monkeypatch.setattr(type(model.rnn.core), "update", lambda self, memory, x: memory)
    batch = jax.tree.map(lambda x: np.repeat(x, 200, 0), sequences).take(slice(CONTEXT + 2))
    loss = jax.jit(functools.partial(objectives.smt_loss, splits=1, **SMT), static_argnames="noise")
    clean, noisy = (loss(model, batch, KEY, noise=noise)[1] for noise in (0.0, 2.0))
    assert noisy["dynamics_loss"] - clean["dynamics_loss"] == pytest.approx(4, rel=0.1)
    assert noisy["decoder_loss"] == clean["decoder_loss"]


@pytest.mark.parametrize("detach", [False, True])
def test_dynamics_train_the_empty_memory_and_unless_detached_the_encoder(
    experiment, sequences, detach
):
    batch = from_the_start(sequences, objectives.smt_window(CONTEXT, FUTURE, 2))

    def dynamics(params):
        model = experiment.model(params)
        return objectives.smt_loss(model, batch, KEY, splits=2, detach=detach, **SMT)[1][
            "dynamics_loss"
        ]

    gradients = jax.jit(jax.grad(dynamics))(experiment.initial_params)
    assert gradients["rnn/core/empty"].any()
    assert gradients["teacher/registers"].any() != detach


@pytest.mark.slow
def test_bfloat16_rounds_the_losses_and_keeps_float32_gradients(experiment):
    changes = {"model.context": CONTEXT, "dtype": "bfloat16"}
    rounded = SMTExperiment(load_config(PAPERS_NEEDLE, TINY | changes), Path())
    for exact_phase, phase in zip(experiment.phases(), rounded.phases(), strict=True):
        arguments = experiment.initial_params, phase.draw(np.random.default_rng(0), 16), KEY
        (loss, _), gradients = jax.jit(jax.value_and_grad(phase.loss, has_aux=True))(*arguments)
        exact, _ = jax.jit(exact_phase.loss)(*arguments)
        assert 0 < abs(loss / exact - 1) < 0.02
        assert all(g.dtype == jnp.float32 and np.isfinite(g).all() for g in gradients.values())


def test_uniformity_draws_only_real_memories_from_every_device():
    memories = np.tile(np.float32([[1, 1], [1, -1]]), (400, 2, 1, 1))  # Two orthogonal tokens.
    mask = np.arange(800).reshape(400, 2) % 7 == 0
    memories[~mask] = normal(0, (~mask).sum(), 2, 2)
    count = mask.sum()
    expected = np.log((count - 1 + count * np.exp(-4)) / (2 * count - 1))
    split, whole = PartitionSpec(mesh.AXIS), PartitionSpec()
    sharded = jax.shard_map(
        lambda m, mask, key: smt.uniformity_loss(m, key, mask=mask, axis_name=mesh.AXIS),
        mesh=mesh.data_mesh(),
        in_specs=(split, split, whole),
        out_specs=whole,
        check_vma=False,
    )
    assert_close(jax.jit(sharded)(memories, mask, KEY), expected, 1e-5)
    gradient = jax.grad(smt.uniformity_loss)(memories, KEY, mask=np.zeros_like(mask))
    assert not gradient.any()


def test_evaluation_follows_its_definitions(model, sequences):
    losses = collections.defaultdict(list)
    decode = jax.jit(lambda m: jax.nn.log_softmax(model.teacher.decode(m, np.zeros(0, int))[0]))
    rolled, labels, stepped, inherited = [], [], [], []
    for inputs, targets, real, asked in zip(*sequences, strict=True):
        memories = {"loss": model.rnn.core.empty_memory()}
        memories["teacher_loss"] = memories["loss"]
        for t in range(real.sum()):
            inherited.append(memories["loss"] - memories["teacher_loss"])
            memories = {name: update(model, m, inputs[t]) for name, m in memories.items()}
            stepped.append(memories["teacher_loss"])
            memories["teacher_loss"] = encode(model, inputs, t)
            rolled.append(memories["loss"])
            labels.append(memories["teacher_loss"])
            for name in memories if asked[t] else ():
                losses[name].append(-read(model, memories[name])[targets[t]])
            stages = {"teacher_decoder": labels, "one_step": stepped, "rollout": rolled}
            for name, found in stages.items() if asked[t] else ():
                losses[f"{name}_loss"].append(-decode(found[-1])[targets[t]])
            if t == CONTEXT - 1:  # Scored only once the RNN has made a step from it.
                memories["primed_loss"] = memories["teacher_loss"]
    assert len(losses) == 6
    expected = {name: np.mean(values) for name, values in losses.items()}
    for name, found in (("drift", rolled), ("one_step_drift", stepped)):
        expected[name] = np.square(np.subtract(found, labels)).mean() / np.var(labels, 0).mean()
    expected["expansion"] = np.linalg.norm(np.subtract(rolled, stepped)) / np.linalg.norm(inherited)

    sums_of = jax.jit(lambda batch: evaluation.batch_sums(model, batch))
    figures = evaluation.evaluate(sums_of, sequences, batch_size=6)
    assert_close({name: figures[name] for name in expected}, expected)
    assert figures["targets"] == sequences.target_mask.sum()
    assert len(figures["drift_by_step"]) == LENGTH


def test_greedy_generation_is_what_the_model_predicts_on_its_own_output(model, sequences):
    prompt = sequences.inputs[:, :2]
    drawn = jax.jit(lambda: generate(model.rnn, prompt, KEY, 0.0, length=5, top_k=0))()
    predictions, _ = jax.jit(model.rnn.__call__)(jnp.concatenate([prompt, drawn], 1))
    np.testing.assert_array_equal(predictions[:, 1:-1].argmax(-1), drawn)


def test_forced_tokens_act_as_a_longer_prompt(model, sequences):
    draw = jax.jit(functools.partial(generate, top_k=0), static_argnames="length")
    given, mask = sequences.inputs[:, 1:], np.tile(np.arange(LENGTH - 1) < 2, (4, 1))
    drawn = draw(model.rnn, sequences.inputs[:, :1], KEY, 0.0, length=5, forced=(given, mask))
    rest = draw(model.rnn, sequences.inputs[:, :3], KEY, 0.0, length=3)
    np.testing.assert_array_equal(drawn, np.hstack([given[:, :2], rest]))


def test_generation_works_in_the_same_memory_at_any_length(model):
    def working_bytes(length):
        draw = jax.jit(lambda x: generate(model.rnn, x, KEY, 1.0, length=length, top_k=0))
        return draw.lower(np.zeros((1, 1), int)).compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(100_000) == working_bytes(1_000)


def test_the_gaussian_head_scores_and_samples_in_the_datas_units():
    head = GaussianHead(((1000.0, 0.0), (50.0, 0.01)), 3, jnp.bfloat16, nnx.Rngs(0))
    predictions = head(jnp.ones((20_000, 3)))
    mean, deviation = np.asarray(predictions[0], float)
    assert (abs(mean - [1000, 0]) < [150, 0.03]).all()
    drawn = head.sample(predictions, KEY, 0.5, 0)
    np.testing.assert_allclose(np.std(drawn - mean, 0), deviation / 2, rtol=0.03)
    scores = head.scores(predictions[0], mean + 2 * deviation)
    loss = 2 + np.log(deviation * np.sqrt(2 * np.pi)).mean()
    assert_close(scores, {"loss": loss, "squared_error": 4 * np.square(deviation).mean()}, 1e-3)


@pytest.mark.parametrize(
    ("temperature", "top_k", "weights"),
    [
        (1, 0, [1, 2, 4]),
        (0.5, 0, [1, 4, 16]),
        (1, 2, [0, 2, 4]),
        (1, 9, [1, 2, 4]),
        (0, 0, [0, 0, 1]),
    ],
)
def test_temperature_and_top_k_shape_the_distribution(temperature, top_k, weights):
    logits = jnp.tile(jnp.log(jnp.array([1.0, 2, 4])), (20_000, 1))
    drawn = TokenHead(3, 1, jnp.float32, nnx.Rngs(0)).sample(logits, KEY, temperature, top_k)
    shares = np.bincount(drawn, minlength=3) / len(drawn)
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.015)


@pytest.mark.slow
def test_the_step_loss_is_the_decoders_on_one_update(model, sequences):
    decode = jax.jit(lambda m: jax.nn.log_softmax(model.teacher.read(m)))
    surprises = []
    for inputs, targets, _, asked in zip(*sequences, strict=True):
        for t in np.flatnonzero(asked):
            before = encode(model, inputs, t - 1) if t else model.rnn.core.empty_memory()
            surprises.append(-decode(update(model, before, inputs[t]))[targets[t]])
    batch = from_the_start(sequences, objectives.smt_window(CONTEXT, FUTURE, LENGTH + 1))
    loss = functools.partial(objectives.smt_loss, splits=LENGTH + 1, step_weight=2.0, **SMT)
    total, parts = jax.jit(functools.partial(loss, future=1))(model, batch, KEY)
    rest = parts["decoder_loss"] + 0.1 * parts["dynamics_loss"] + 0.5 * parts["uniformity_loss"]
    assert_close([parts["step_loss"], (total - rest) / 2], [np.mean(surprises)] * 2, 1e-5)

    # With a longer future, the updated memory must serve the later targets too.
    labels = model.teacher.encode(sequences.inputs)
    empty, x = model.rnn.initial_state(len(labels)), model.rnn.embed(sequences.inputs)
    stepped = model.rnn.core.update(jnp.hstack([empty[:, None], labels[:, :-1]]), x)
    expected = model.teacher.decoder_scores(stepped, sequences, future=FUTURE)["loss"]
    assert_close(jax.jit(loss)(model, batch, KEY)[1]["step_loss"], expected, 1e-5)


def test_far_splits_at_every_cut_average_the_near_and_the_far_loss(model, sequences):
    batch = from_the_start(sequences, objectives.smt_window(CONTEXT, FUTURE, LENGTH + 1))

    def loss(**options):
        options = SMT | {"splits": LENGTH + 1, "dynamics_weight": None} | options
        compiled = jax.jit(functools.partial(objectives.smt_loss, **options))
        return compiled(model, batch, KEY)[1]["decoder_loss"]

    assert_close(loss(far_splits=LENGTH + 1), (loss(future=1) + loss()) / 2, 1e-5)


@pytest.mark.parametrize("encoder", ["one_pass", "windowed"])
def test_a_convolved_teacher_is_causal_and_sees_its_neighbours(encoder):
    sizes = {"context": 4, "head_size": 4, "encoder_layers": 1, "encoder": encoder}
    teacher = smt.Teacher(9, 8, short_convolution=True, rngs=nnx.Rngs(0), **sizes)
    teacher.encoder.blocks[0].out.kernel[...] *= 0  # So that attention brings nothing.
    inputs = np.ones((2, 9), int)
    inputs[1, 2] = 5
    first, second = jax.jit(lambda x: teacher.encode(x))(inputs)
    changed = np.abs(first - second).max((1, 2)) > 1e-6
    np.testing.assert_array_equal(np.flatnonzero(changed), [2, 3, 4, 5])


def test_whole_sequence_accuracy_needs_every_target(model, sequences):
    answers = np.array(jax.jit(lambda x: model.rnn(x)[0].argmax(-1))(sequences.inputs))
    answers[0, 5] += 1
    answers[2, 5] += 1  # Which is padding.
    batch = sequences._replace(targets=answers % 17, target_mask=sequences.input_mask)
    sums = jax.jit(lambda x: evaluation.batch_sums(type(model)(model.rnn, None), x, True))
    metrics = evaluation.evaluate(sums, batch, 8)
    assert (metrics["accuracy"], metrics["step_accuracy"]) == (3 / 4, 20 / 21)

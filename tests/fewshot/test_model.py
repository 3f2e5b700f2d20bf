import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from srwm_smt import load_config
from srwm_smt.data.episodes import Episodes
from srwm_smt.fewshot import objectives
from srwm_smt.fewshot.augment import add_noise, warp
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.fewshot.model import Classifier
from srwm_smt.training import optimizers, parameters
from tests.helpers import assert_close, golden, normal


def authors_parameters(vectors, core):
    params = {}

    def linear(ours, theirs):
        params[f"{ours}/kernel"] = vectors[f"{theirs}.weight"].T
        if f"{theirs}.bias" in vectors:
            params[f"{ours}/bias"] = vectors[f"{theirs}.bias"]

    def norm(ours, theirs):
        params[f"{ours}/norm/scale"] = vectors[f"{theirs}.weight"]
        params[f"{ours}/norm/bias"] = vectors[f"{theirs}.bias"]

    linear("project", "input_proj")
    linear("head", "out_layer")
    for i in range(4):
        ours, theirs = f"vision/blocks/{i}", f"conv_layers.{i}"
        params[f"{ours}/kernel"] = vectors[f"{theirs}.0.weight"].transpose(2, 3, 1, 0)
        params[f"{ours}/bias"] = vectors[f"{theirs}.0.bias"]
        norm(ours, f"{theirs}.1")
        params[f"{ours}/norm/mean"] = vectors[f"{theirs}.1.running_mean"]
        params[f"{ours}/norm/variance"] = vectors[f"{theirs}.1.running_var"]
    for i in range(2):
        mixer, ff = f"cores/0/mixers/{i}", f"cores/0/feedforwards/{i}"
        first, second = f"layers.{2 * i}", f"layers.{2 * i + 1}"
        norm(mixer, f"{first}.layer_norm")
        norm(ff, f"{second}.layer_norm")
        linear(f"{mixer}/out", f"{first}.out_linear")
        linear(f"{ff}/up", f"{second}.ff_layers.0")
        linear(f"{ff}/down", f"{second}.ff_layers.3")
        if core == "srwm":
            blocks = [vectors[f"{first}.{block}"][0] for block in ("W_y", "W_q", "W_k", "w_b")]
            params[f"{mixer}/w0"] = np.concatenate(blocks, -1)
        else:
            linear(f"{mixer}/project", f"{first}.slow_net")
    return params


@pytest.mark.parametrize(("core", "name"), [("srwm", "omniglot"), ("deltanet", "fc100_deltanet")])
def test_whole_models_match_the_authors(core, name):
    vectors = golden(f"fewshot_{core}_model")
    sizes = {"model.width": 24, "core.layers": 2, "core.heads": 3, "core.ff_width": 48}
    initial, rebuild = parameters.split(Classifier(load_config(f"fewshot/{name}:paper", sizes)))
    params = authors_parameters(vectors, core)
    chex.assert_trees_all_equal_shapes(initial, params)

    def run(params):
        model = rebuild(params)
        features = model.features(vectors["images"].transpose(1, 0, 3, 4, 2))
        logits, _, hidden = model.read(features, vectors["labels_in"].T, None, None)
        return {"features": features, "h_in": hidden[0], "h_3": hidden[1], "logits": logits}

    found = jax.jit(run)(params)
    assert_close(found, {name: vectors[name].swapaxes(0, 1) for name in found})


WARM = None
PAPER_RUNS = {
    # Parameters, shots, dropout of the core and of the vision net, rate.
    "omniglot": (1_342_021, 1, 0, 0, 1e-3),
    "miniimagenet_1shot": (2_052_837, 1, 0.1, 0.1, WARM),
    "miniimagenet": (3_628_773, 5, 0.1, 0.1, WARM),
    "miniimagenet_1shot_deltanet": (5_509_093, 1, 0.1, 0.3, 1e-4),
    "miniimagenet_deltanet": (5_509_093, 5, 0, 0.2, 3e-4),
    "miniimagenet_lstm": (7_533_797, 5, 0, 0.1, 3e-4),
    "fc100": (1_880_805, 5, 0.1, 0.1, WARM),
    "fc100_deltanet": (4_018_917, 5, 0, 0.2, WARM),
    "fc100_res12": (4_117_125, 5, 0.3, 0.3, WARM),
    "delayed": (870_885, 15, 0, 0, 3e-4),
}


@pytest.mark.parametrize("name", PAPER_RUNS)
def test_paper_variants_are_the_papers_runs(name):
    config, (*expected, rate) = load_config(f"fewshot/{name}:paper"), PAPER_RUNS[name]
    count = parameters.count(nnx.eval_shape(lambda: Classifier(config)))
    assert [count, config.episode.shots, config.core.dropout, config.vision.dropout] == expected
    assert (config.vision.frozen, config.pretrain.steps, config.curriculum.steps) == (False, 0, 0)
    train, s = config.train, np.array([1, 100, 5000, 200_000])
    schedule = optimizers.schedule(
        train.schedule, train.learning_rate, train.steps, train.warmup_share
    )
    rates = np.full(4, rate) if rate else 256**-0.5 * np.minimum(s**-0.5, s * 5000**-1.5)
    np.testing.assert_allclose([schedule(done) for done in s - 1], rates, rtol=1e-5)


@pytest.mark.parametrize(
    "changes",
    [
        {"core.radius": 2.0, "train.recall_weight": 1.0},
        {"core.gates": 1},
        {"core.short_convolution": True},
        {"core.name": "lstm"},
    ],
    ids=str,
)
def test_each_query_is_answered_as_if_it_were_the_only_one(changes):
    model = Classifier(load_config("fewshot/omniglot:smoke", changes))
    features, labels = normal(0, 2, 8, 8), np.array([[0, 1, 2, 3, 4, 0, 0, 0]] * 2)
    together = jax.jit(lambda: model.answer(features, labels, 3).logits)()
    last = jax.jit(lambda steps: model(jnp.array(features)[:, steps], labels[:, :6])[0][:, -1])
    for query in (5, 6, 7):
        assert_close(together[:, query - 5], last(np.r_[:5, query]))


def test_the_episode_loss_leaves_out_padding_and_recalls_the_step_before():
    model = Classifier(load_config("fewshot/delayed:smoke"))
    features, targets = normal(0, 2, 6, 8), np.random.default_rng(0).integers(5, size=(2, 6))
    real = np.tile(np.arange(6) < 4, (2, 1))
    batch = Episodes(features, None, np.roll(targets, 1, 1), targets, real, real)
    loss, metrics = jax.jit(
        lambda: objectives.episode_loss(model, batch, None, queries=0, recall_weight=3)
    )()
    logits, _, hidden = jax.jit(
        lambda: model.read(features[:, :4], batch.shown[:, :4], None, None)
    )()
    entropy = -jnp.take_along_axis(jax.nn.log_softmax(logits), targets[:, :4, None], -1).mean()
    recall = jnp.square(model.recall(hidden[1])[:, 1:] - features[:, :3]).mean()
    assert_close([loss, metrics["recall_loss"]], [entropy + 3 * recall, recall])


def test_the_vision_nets_losses_by_hand():
    features, classes = jnp.array([[1.0, 0], [3, 0], [0, 1], [0, 2]]), jnp.array([7, 7, 2, 2])
    loss, gradient = jax.value_and_grad(lambda x: objectives.contrastive_loss(x, classes, 0.5)[0])(
        features
    )
    assert_close(loss, np.log(1 + 2 * np.exp(-2)))
    chex.assert_tree_all_finite(gradient)
    opposed = jnp.array([[1.0, 0], [-1, 0], [0, 1], [0, 2]])
    assert_close(objectives.offset_loss(opposed, jnp.array([0, 0, 1, 1]), 2), 0.5)


def test_a_warp_of_no_strength_only_mirrors_what_it_may():
    images, key = normal(0, 16, 6, 6, 2), jax.random.key(0)
    warped = warp(images, key, 0.0, np.arange(16) < 8)
    same, flipped = (abs(warped - x).max((1, 2, 3)) < 1e-4 for x in (images, images[:, :, ::-1]))
    assert same[8:].all()
    assert (same | flipped).all()
    assert flipped.any()
    assert abs(warp(images, key, 0.2, np.zeros(16, bool)) - images).max((1, 2, 3)).min() > 0.1


def test_the_papers_stream_standardizes_each_data_set_its_own_way(tmp_path):
    images = np.full((2, 1, 1, 3), [[[[0]]], [[[255]]]], np.uint8)
    config = load_config("fewshot/delayed:smoke", {"images.standardize": True})
    scaled = FewShotExperiment(config, tmp_path)._scaled(images, np.array([0, 1]))
    assert load_config("fewshot/delayed:paper").images.standardize
    expected = [[-0.922 / 0.084] * 3, [0.515 / 0.229, 0.544 / 0.224, 0.594 / 0.225]]
    assert_close(scaled[:, 0, 0], np.array(expected))


def test_noise_keeps_the_features_size():
    features = normal(0, 100, 100)
    noisy = add_noise(features, jax.random.key(0), 2.0)
    assert_close([noisy.std(), (noisy * features).mean()], [1.0, 5**-0.5], 0.05)

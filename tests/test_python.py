"""Streaming, exported files, a user's additions to training, and cores outside NNX."""

import functools
import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

import srwm_smt
from srwm_smt import InputError, cli, nn, tensor_files
from srwm_smt.run_folder import Record, RunFolder
from srwm_smt.training.additions import Additions
from tests.helpers import ROOT, TINY, assert_close, damaged, normal
from tests.training import regression

FORMAT_1 = ROOT / "tests/formats/1"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("method", ["smt", slow("fewshot"), slow("rl")])
def test_an_exported_model_streams_across_a_saved_state_to_the_same_outputs(method, tmp_path):
    file, saved = tmp_path / "model.safetensors", tmp_path / "state.safetensors"
    cli.main(["export", f"--workdir={FORMAT_1 / method}", f"--output={file}"])
    run = srwm_smt.load(file)
    assert run.results == RunFolder(FORMAT_1 / method).read("results.json")
    assert safetensors.numpy.load_file(file).keys() == run._params.keys()
    recorded = json.loads((FORMAT_1 / "answers.json").read_text())[method]
    inputs, outputs = list(map(jnp.array, recorded["inputs"])), []
    state = like = run.model.initial_state(len(inputs[0]))
    for t in range(inputs[0].shape[1]):
        logits, *_, state = run.step(*(x[:, t] for x in inputs), state=state)
        outputs.append(logits)
        nn.save_state(saved, state)
        state = nn.load_state(saved, like)
    assert_close(np.stack(outputs, 1), np.array(recorded["outputs"]))
    with pytest.raises(InputError, match="another model's or batch's state"):
        nn.load_state(saved, run.model.initial_state(7))
    with pytest.raises(InputError, match="or an exported run"):
        srwm_smt.load(saved)
    with pytest.raises(InputError, match="a batch of inputs"):
        run.step(3)


def test_a_damaged_file_is_refused_or_reads_the_same(tmp_path):
    path, rng = tmp_path / "a.safetensors", np.random.default_rng(0)
    written = {"w": normal(0, 3, 4).T, "count": np.array(3, np.int32)}, {"format_version": 99}
    tensor_files.write(path, *written)
    with pytest.raises(InputError, match="format version 99"):
        srwm_smt.load(path)
    content, read = path.read_bytes(), []
    for altered in [content, *(damaged(rng, content) for _ in range(500))]:
        path.write_bytes(altered)
        try:
            read.append(tensor_files.read(path))
        except InputError:
            continue
        chex.assert_trees_all_equal(read[-1], written)
    assert 1 <= len(read) < 50
    with pytest.raises(InputError, match=r"must end in \.safetensors"):
        tensor_files.write(tmp_path / "config.json", *written)


def test_an_optimiser_a_loss_and_a_metric_join_training_and_are_needed_to_resume(tmp_path):
    def weights(model):
        return model.head.linear.kernel[...].sum()

    own = {
        "optimizer": lambda rate: optax.sgd(lambda step: 1e-6 * rate(step)),
        "extra_loss": lambda model, batch, phase: 1e6 * weights(model),
        "extra_metrics": lambda model, batch, phase: {f"sum_{phase}": weights(model)},
    }
    changes = TINY | {"method": "bptt", "core.name": "lstm", "core.layers": 1}
    changes |= {"bptt.schedule": "constant", "bptt.learning_rate": 0.01}
    run = srwm_smt.train("smt/needle", tmp_path, changes, **own)
    lines = RunFolder(tmp_path).read_metrics()[:3]
    sums = [line["bptt/sum_bptt"] for line in lines]
    assert_close(np.diff(sums), np.full(2, -0.01 * run.model.head.linear.kernel.size))
    assert_close([line["bptt/extra_loss"] / 1e6 for line in lines], sums)
    with pytest.raises(InputError, match="began with optimizer and extra_loss, and now has neit"):
        srwm_smt.train("smt/needle", tmp_path, changes)


@pytest.mark.parametrize(
    ("additions", "message"),
    [
        ({"optimizer": "adam"}, "must be an Optax transformation"),
        ({"extra_loss": lambda model, batch, phase: batch[1]}, "extra_loss must be a scalar"),
        ({"extra_metrics": lambda *_: {"loss": 0}}, "a metric named 'loss' already"),
    ],
)
def test_a_mistake_in_an_addition_is_named(tmp_path, additions, message):
    with pytest.raises(InputError, match=message):
        regression.train(tmp_path, phases=[Additions(**additions).to(regression.FIRST, dict)])


@pytest.mark.parametrize("core", [nn.SRWM, *(slow(x) for x in (nn.LSTM, nn.CausalTransformer))])
def test_a_core_computes_the_same_from_linen_and_as_functions(core):
    settings = {"layers": 1} | ({} if core is nn.LSTM else {"heads": 2})
    settings |= {"window": 4} if core is nn.CausalTransformer else {}
    x, key, module = normal(0, 2, 5, 8), jax.random.key(0), core(8, **settings, rngs=nnx.Rngs(0))
    init, apply, initial_state = nn.as_functions(core, 8, **settings)
    params = init(key)
    expected = jax.jit(lambda x: module(x))(x)
    assert_close(jax.jit(apply)(params, x, initial_state(params, 2)), expected)
    linen = nnx.bridge.to_linen(core, 8, **settings)
    chex.assert_trees_all_equal_shapes(jax.eval_shape(linen.init, key, x)["params"], params)
    assert_close(jax.jit(linen.apply)({"params": params}, x), expected)


def test_configs_are_listed_and_shown_resolved(capsys):
    cli.main(["configs"])
    assert "1 min  Retrieval of one marked symbol" in capsys.readouterr().out
    cli.main(["configs", "smt/needle:paper", "--config.task.length=7"])
    assert json.loads(capsys.readouterr().out)["dmt"]["rollout"] == 8


def test_a_comparison_gives_the_spread_of_runs_that_differ_in_their_seed(tmp_path):
    for i, (seed, dtype) in enumerate([(0, "float32"), (1, "float32"), (2, "bfloat16")]):
        folder = RunFolder(shutil.copytree(FORMAT_1 / "smt", tmp_path / str(i)))
        changes = {"seed": seed, "dtype": dtype, "log_every": i}
        folder.write_record(Record(config=folder.read_record().config | changes))
        folder.write("results.json", {"finished": True, "test/loss": 1.0 + 2 * i})
        folder.metrics.unlink()
    page = srwm_smt.report(sorted(tmp_path.iterdir()), tmp_path).read_text("utf-8")
    assert page.count("±") == page.count("<th>test/loss</th><td>2 ± 1.4</td>") == 1

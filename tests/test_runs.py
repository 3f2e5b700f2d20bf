"""Whole runs, through the command line and from Python."""

import html
import json
import re
import shutil
import subprocess
import sys

import chex
import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError, cli, load_config
from srwm_smt.ops import cpu, dispatch, selection
from srwm_smt.reports import charts, plots
from tests.helpers import TINY, logged

BPTT = TINY | {"method": "bptt"}
PROMPT = "<script>alert(1)</script> é"


def command(capsys, *arguments, **overrides):
    capsys.readouterr()
    cli.main([*map(str, arguments), *(f"--config.{k}={v}" for k, v in overrides.items())])
    return capsys.readouterr()


def failure(capsys, *arguments, **overrides):
    with pytest.raises(SystemExit) as stop:
        command(capsys, *arguments, **overrides)
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "book.txt"
    path.write_text("the cat sat on the mat. " * 100)
    windows = {"model.context": 4, "smt.splits": 2, "dmt.rollout": 5, "bptt.rollout": 5}
    windows |= {"smt.future": 2, "dmt.truncate": 2}
    return TINY | windows | {"task.path": path, "task.prompt": PROMPT}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory, overrides):
    path = tmp_path_factory.mktemp("runs") / "<b>whole"
    srwm_smt.train(load_config("smt/text", overrides), path)
    return path


def test_eval_prints_the_results_file(workdir, capsys):
    printed = json.loads(command(capsys, "eval", f"--workdir={workdir}").out)
    assert printed == json.loads((workdir / "results.json").read_text())
    assert (printed["step"], printed["finished"]) == (6, True)
    assert printed["test/loss"] != printed["valid/loss"]


def test_the_results_are_the_deployed_models(workdir):
    run = srwm_smt.load(workdir)
    batch = run._experiment.held_out("test")
    logits = np.asarray(run.model(batch.inputs)[0], np.float64)[batch.target_mask]
    right = logits[np.arange(len(logits)), batch.targets[batch.target_mask]]
    loss = (np.log(np.exp(logits).sum(-1)) - right).mean()
    assert run.results["test/loss"] == pytest.approx(loss, rel=1e-5)


def test_the_config_file_is_resolved_and_versioned(workdir):
    record = json.loads((workdir / "config.json").read_text())
    assert record["format_version"] == 2
    assert record["versions"]["numpy"] == np.__version__
    assert record["config"]["smt"]["steps"] == 3
    assert record["encodings"] == {record["config"]["task"]["path"]: "utf-8"}
    assert record["config"]["task"]["encoding"] == ""


def test_sample_continues_a_prompt_by_its_seed(workdir, capsys):
    printed = command(capsys, "sample", f"--workdir={workdir}", "--prompt=the", "--length=20").out
    run = srwm_smt.load(workdir)
    assert printed == run.sample("the", length=20) + "\n"
    assert printed != run.sample("the", length=20, seed=1) + "\n"
    assert printed.startswith("the")
    with pytest.raises(InputError, match="temperature must be"):
        run.sample(temperature=-1)


def test_a_run_stopped_in_smt_resumes_through_dmt_to_the_same_weights(
    workdir, overrides, tmp_path, capsys
):
    train = ("train", "--config=smt/text", f"--workdir={tmp_path}")
    stopped = command(capsys, *train, **overrides, time_budget_seconds=1e-9)
    assert "time budget ran out at step 1" in stopped.err
    assert "has not finished" in (tmp_path / "report.html").read_text()
    params = srwm_smt.load(tmp_path)._params
    np.testing.assert_array_equal(
        params["rnn/head/linear/bias"], params["teacher/head/linear/bias"]
    )

    resumed = command(capsys, *train, **overrides)
    assert "Resuming from step 1" in resumed.out
    assert f"Report: {tmp_path / 'report.html'}" in resumed.out
    chex.assert_trees_all_equal(srwm_smt.load(tmp_path)._params, srwm_smt.load(workdir)._params)
    assert logged(tmp_path) == logged(workdir)


@pytest.mark.slow
def test_dmt_from_a_shared_teacher_is_the_same_dmt(workdir, overrides, tmp_path):
    def train(name, **changes):
        return srwm_smt.train(load_config("smt/text", overrides | changes), tmp_path / name)

    train("teacher", **{"dmt.steps": 0})
    student = train("student", init_from=tmp_path / "teacher")
    assert student.results["step"] == 3
    chex.assert_trees_all_equal(student._params, srwm_smt.load(workdir)._params)
    with pytest.raises(InputError, match=r"has another size: .* is \[2, 8\] there and \[3, 8\]"):
        train("larger", init_from=tmp_path / "teacher", **{"model.memory_tokens": 3})
    assert not (tmp_path / "larger").exists()


@pytest.mark.slow
def test_an_srwm_trains_in_bfloat16_and_logs_its_norm(workdir, tmp_path, capsys):
    changes = {"core.name": "srwm", "core.layers": 1, "dtype": "bfloat16", "bptt.accumulate": 2}
    run = srwm_smt.train(load_config("smt/needle", BPTT | changes), tmp_path / "srwm")
    lines = logged(tmp_path / "srwm")
    assert [line["bptt/max_fast_weight_norm"] > 1 for line in lines[:3]] == [True] * 3
    assert re.fullmatch(r"3 0 7 0 → \d+", run.sample("3 0 7 0"))
    with pytest.raises(InputError, match="numbers from 0 to 16"):
        run.sample("Once")

    command(capsys, "report", workdir, tmp_path / "srwm", f"--output={tmp_path / 'both.html'}")
    page = (tmp_path / "both.html").read_text()
    assert "<tr><th>method</th><td>smt</td><td>bptt</td></tr>" in page
    assert f"<td>{run.results['test/loss']:.5g}</td>" in page
    assert "bptt/max_fast_weight_norm" in page


@pytest.mark.slow
def test_training_falls_back_from_a_wrong_kernel(tmp_path, monkeypatch):
    if cpu.missing():
        pytest.skip("the CPU kernel is not built")
    kernel = cpu.srwm
    monkeypatch.setattr(cpu, "srwm", lambda x, *rest, **options: kernel(2 * x, *rest, **options))
    monkeypatch.setattr(selection, "failed", {})
    monkeypatch.setattr(dispatch, "_compiled", dispatch._compiled.__wrapped__)
    changes = BPTT | {"core.name": "srwm", "core.layers": 1}
    with pytest.warns(RuntimeWarning, match="falls back to `scan`"):
        run = srwm_smt.train(load_config("smt/needle", changes), tmp_path / "auto")
    config = load_config("smt/needle", changes | {"core.implementation": "scan"})
    expected = srwm_smt.train(config, tmp_path / "scan").results["test/loss"]
    assert run.results["test/loss"] == pytest.approx(expected, rel=1e-5)


def test_the_report_is_self_contained_and_text_stays_text(workdir, monkeypatch):
    monkeypatch.setattr(charts, "plot", plots.plot)
    page = srwm_smt.report(workdir).read_text()
    assert "<script" not in page
    assert "<b>whole" not in page
    assert html.escape(PROMPT) in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    for caption in ("Validation loss", "Along a rollout", "smt/dynamics_loss", "dmt/readout_loss"):
        assert f"<figcaption>{caption}</figcaption>" in page


CONFIG_WITH_A_CORE = """
import jax.numpy as jnp
import srwm_smt
from srwm_smt import nn, ops

class Leaky(nn.Core):
    def __init__(self, width, *, keep, rngs):
        self.width, self.keep = width, keep

    def initial_state(self, batch_size):
        return jnp.zeros((batch_size, self.width))

    def __call__(self, inputs, state=None, reset=None, *, key=None):
        state = self.initial_state(len(inputs)) if state is None else state
        return ops.unroll(lambda h, x: (self.keep * h + x,) * 2, state, inputs, reset=reset)

nn.register_core("leaky", Leaky)

def get_config(variant):
    config = srwm_smt.load_config(f"smt/needle:{variant}", {"method": "bptt"}).unlock()
    config.core.update(name="leaky", keep=0.5)
    return config
"""


@pytest.mark.slow
def test_a_users_core_trains_and_a_new_process_needs_its_config(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(CONFIG_WITH_A_CORE)
    config, folder = f"--config={tmp_path / 'mine.py'}:smoke", f"--workdir={tmp_path / 'run'}"
    command(capsys, "train", config, folder, **TINY, **{"core.keep": 0.9})

    def evaluate(*flags):
        arguments = [sys.executable, "-m", "srwm_smt", "eval", folder, *flags]
        return subprocess.run(arguments, capture_output=True, text=True, check=False)

    refused = evaluate()
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "pass that file as --config" in refused.stderr
    # That process has one device, and this one wrote the checkpoint on two.
    stored = json.loads((tmp_path / "run/results.json").read_text())
    assert json.loads(evaluate(config).stdout) == pytest.approx(stored, rel=1e-5)


def test_a_changed_config_is_refused_by_field(workdir, overrides, capsys):
    before = (workdir / "config.json").read_bytes()
    train = ("train", "--config=smt/text", f"--workdir={workdir}")
    assert "seed was 0 and is now 1" in failure(capsys, *train, **overrides, seed=1)
    assert (workdir / "config.json").read_bytes() == before


def test_someone_elses_files_are_left_alone(tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    message = failure(capsys, "train", "--config=smt/needle", f"--workdir={tmp_path}")
    assert "is not a run folder" in message
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_missing_data_says_where_it_goes_and_writes_nothing(tmp_path, capsys):
    flags = (f"--workdir={tmp_path / 'run'}", f"--data_dir={tmp_path}")
    message = failure(capsys, "train", "--config=smt/text:smoke", *flags)
    assert str(tmp_path / "tinystories") in message
    assert "--config.task.path" in message
    assert not list(tmp_path.iterdir())


def test_a_damaged_checkpoint_and_a_newer_format_are_named(workdir, tmp_path):
    copy = shutil.copytree(workdir, tmp_path / "copy")
    for file in copy.glob("checkpoints/*/deployed/**/d/*"):
        file.write_bytes(b"")
    with pytest.raises(InputError, match="checkpoints/6 cannot be read"):
        srwm_smt.load(copy)
    (copy / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        srwm_smt.load(copy)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "--workdir=x"], "--config is required"),
        (["train", "--config=smt/needle"], "--workdir is required"),
        (["train", "--config.sed", "1", "--config=smt/needle", "--workdir=x"], "mean 'seed'"),
        (["train", "smt/needle"], "Unexpected 'smt/needle'"),
        (["eval", "--work_dir=x"], "Did you mean '--workdir'"),
        (["eval", "--workdir=nowhere"], "nowhere is not a run folder: it does not exist"),
        (["export", "--config.seed=1"], "takes no overrides"),
        (["sample", "--length=long"], "--length=long"),
        (["report"], "at least one run folder"),
    ],
)
def test_command_line_mistakes_end_in_one_message(arguments, message, capsys):
    assert message in failure(capsys, *arguments)


def test_help_lists_commands_flags_and_configs(capsys):
    assert "sample" in command(capsys, "--help").out
    assert "--temperature" in command(capsys, "sample", "--help").out
    assert "`srwm-smt configs`" in command(capsys, "train", "--help").out
    assert "smt/needle" in command(capsys, "configs").out

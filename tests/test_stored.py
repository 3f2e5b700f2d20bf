"""What a release wrote gives the same outputs in this one, and resumes as it would have."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import srwm_smt
from srwm_smt.config import flatten
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs.preparing import prepare
from tests.helpers import ROOT, assert_close
from tests.stored import CASES

FIRST, SECOND = ROOT / "tests/formats/1", ROOT / "tests/formats/873223e"
ANSWERS = json.loads((SECOND / "answers.json").read_text())


@pytest.mark.parametrize("method", ["smt", "fewshot", "rl"])
def test_the_first_folders_answer_as_they_did(method, tmp_path):
    copy = shutil.copytree(FIRST / method, tmp_path / method)
    recorded = json.loads((FIRST / "answers.json").read_text())[method]
    outputs, *_ = srwm_smt.load(copy).model(*map(jnp.array, recorded["inputs"]))
    assert_close(outputs, np.array(recorded["outputs"]))
    assert "has not finished" in srwm_smt.report(copy).read_text()


@pytest.mark.slow
def test_one_of_the_first_folders_resumes(tmp_path, capsys):
    copy = shutil.copytree(FIRST / "smt", tmp_path / "smt")
    config = srwm_smt.load(copy).config
    config.time_budget_seconds = 0.0
    assert srwm_smt.train(config, copy).results["finished"]
    assert "Resuming from step 1" in capsys.readouterr().out


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SECOND, tmp_path / "project"))


def assert_same_results(found, stored):
    stored = {name: x for name, x in stored.items() if name != "train_seconds"}
    assert {name: found[name] for name in stored} == pytest.approx(stored, rel=2e-3, abs=1e-5)


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", CASES)
def test_a_folder_and_its_export_answer_as_they_did(name):
    for path in (name, f"{name}.safetensors"):
        found = CASES[name].ask(srwm_smt.load(path))
        assert_close(np.array(found["numbers"]), np.array(ANSWERS[name]["numbers"]), 1e-5)
        assert found["text"] == ANSWERS[name]["text"]
    results = srwm_smt.load(name, data=CASES[name].data()).evaluate()
    assert_same_results(results, ANSWERS[name]["results"])


@pytest.mark.usefixtures("project")
@pytest.mark.filterwarnings("ignore:The run keeps")
def test_a_stored_run_does_not_take_a_changed_field_in_silence():
    with pytest.raises(srwm_smt.InputError, match=r"core\.radius was 0\.0 and is now 16\.0"):
        CASES["formal"].train("formal", **{"core.radius": 16})


def prepared(name, overrides, path, data=None):
    return prepare(srwm_smt.load_config(name, overrides), RunFolder.at(path), ROOT, data).config


@pytest.mark.usefixtures("project")
@pytest.mark.parametrize("name", CASES)
def test_the_same_command_gives_a_stored_run_its_own_config(name):
    case = CASES[name]
    with pytest.warns(UserWarning, match=r"keeps what it began with: .*core\.radius=0\.0"):
        config = flatten(prepared(case.config, case.overrides, name, case.data()))
    stored = flatten(json.loads((SECOND / name / "config.json").read_text())["config"])
    found = json.loads(json.dumps({field: config[field] for field in stored}))
    differing = {field for field in stored if found[field] != stored[field]}
    assert differing - {"task.path"} == {"time_budget_seconds"}


@pytest.mark.filterwarnings("ignore:The run keeps")
@pytest.mark.parametrize(
    ("name", "message"),
    [("formal/parity", "task.name was 'needle'"), ("rl/recall", "experiment was 'smt'")],
)
def test_another_config_does_not_take_over_a_stored_run(name, message):
    with pytest.raises(srwm_smt.InputError, match=message):
        prepared(name, {}, FIRST / "smt")


def test_a_run_of_a_removed_config_resumes_under_its_replacement(tmp_path):
    folder = RunFolder(shutil.copytree(FIRST / "smt", tmp_path / "run"))
    content = folder.read("config.json")
    content["config"]["task"] = task = {"name": "parity", "length": 8}
    folder.write("config.json", content)
    with pytest.warns(UserWarning, match=r"task\.name='parity'"):
        config = prepared("formal/parity", {"method": "smt"}, folder.path)
    assert (config.task.to_dict(), config.core.name) == (task | {"most_targets": 0}, "memory")


@pytest.mark.usefixtures("project")
def test_weights_bring_their_radius_and_heads_to_a_new_run():
    start = {"init_from": "formal.safetensors"}
    case = CASES["formal"]
    with pytest.warns(UserWarning, match=r"core\.radius is 0\.0"):
        case.train("tuned", **start, time_budget_seconds=1e-9)
    with pytest.warns(UserWarning, match=r"began with: core\.radius=0\.0, core\.unit_heads=0\.$"):
        assert prepared(case.config, case.overrides | start, "tuned").core.radius == 0
    with pytest.raises(srwm_smt.InputError, match=r"trained with core\.radius=0\.0"):
        CASES["formal"].train("bounded", **start, **{"core.radius": 16})
    with pytest.raises(srwm_smt.InputError, match=r"trained with core\.unit_heads=0"):
        CASES["formal"].train("mixed", **start, **{"core.unit_heads": 2})
    srwm_smt.load("formal", overrides={"core.radius": 16}).export("bounded.safetensors")
    bounded = case.overrides | {"init_from": "bounded.safetensors"}
    assert prepared(case.config, bounded, "bounded").core.radius == 16
    with pytest.raises(srwm_smt.InputError, match=r"trained with core\.radius=16\.0"):
        prepared("formal/parity:paper", bounded, "published")


@pytest.mark.usefixtures("project")
@pytest.mark.filterwarnings("ignore:The run keeps")
def test_a_file_that_sets_the_heads_resumes_with_no_unit_head():
    Path("own.py").write_text(
        "import srwm_smt\n"
        "def get_config():\n"
        f"    config = srwm_smt.load_config({CASES['formal'].config!r}, {{'core.heads': 8}})\n"
        f"    config.core.heads = {srwm_smt.load('formal').config.core.heads}\n"
        "    return config\n"
    )
    assert prepared("own.py", CASES["formal"].overrides, "formal").core.unit_heads == 0


@pytest.mark.usefixtures("project")
def test_a_stored_agent_acts_on_its_environments_own_observations():
    agent, flat = srwm_smt.load("gymnasium.safetensors"), np.zeros((1, 45))
    flat[0, [14, 32 + 10, 43]] = 1
    assert_close(agent.step([(14, 10, 0)], [0.0], [0]), agent.step(flat, [0.0], [0]))


@pytest.mark.usefixtures("project")
@pytest.mark.filterwarnings("ignore:The run keeps")
@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=[pytest.mark.slow] * (x not in ("text", "arrays"))) for x in CASES],
)
def test_the_same_command_resumes_with_the_settings_that_it_began_with(name):
    began = srwm_smt.load(name).config.to_dict()
    CASES[name].train(name, time_budget_seconds=1e-9)  # Which writes its record again.
    run = CASES[name].train(name)
    assert run.config.to_dict() == began | {"time_budget_seconds": 0.0}
    assert run.results["finished"]
    if name != "gymnasium":  # An agent starts new episodes at each launch.
        assert_same_results(run.results, ANSWERS[name]["resumed"])

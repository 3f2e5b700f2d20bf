"""A run knows its data by content, and works after it has moved."""

import json
import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError, smt
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs.preparing import prepare
from srwm_smt.smt import recipes
from srwm_smt.tasks import TASKS
from tests.helpers import TINY

SMALL = TINY | {"method": "bptt", "core.name": "lstm", "bptt.schedule": "constant"}
STORIES = [f"The cat sat on mat number {i}. 早上下了雪。" for i in range(200)]
OWN = SMALL | {"task.path": "stories.jsonl", "task.tokenizer": "bpe:300"}


def write_stories(path, stories=STORIES):
    path.write_text("".join(json.dumps({"text": x}) + "\n" for x in stories))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_stories(folder / "stories.jsonl")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        results = srwm_smt.train("smt/text:smoke", "run", OWN).results
    return folder.rename(folder.with_name("moved")), results


@pytest.fixture
def project(trained, tmp_path, monkeypatch):
    """A copy, on a machine with another cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(shutil.copytree(trained[0], tmp_path / "renamed"))
    return tmp_path / "renamed"


def test_a_renamed_project_evaluates_and_resumes(project, trained):
    assert srwm_smt.load("run").evaluate() == trained[1]
    assert srwm_smt.train("smt/text:smoke", "run", OWN | {"bptt.steps": 4}).results["step"] == 4


def test_other_data_is_refused_and_the_same_data_may_move(project):
    shutil.copy("stories.jsonl", "kept.jsonl")
    write_stories(project / "stories.jsonl", STORIES[::-1])
    with pytest.raises(InputError, match=r"stories\.jsonl is not the data"):
        srwm_smt.train("smt/text:smoke", "run", OWN)
    moved = srwm_smt.load_config("smt/text:smoke", OWN | {"task.path": "kept.jsonl"})
    assert prepare(moved, RunFolder.at("run"), project).config.task.path.endswith("kept.jsonl")


def test_bits_per_byte_count_the_bytes_of_the_tokens(project):
    run = srwm_smt.load("run", overrides={"eval.test_sequences": 0})
    results, test = run.evaluate(), smt.task_sequences(run.config, "test")
    text = run._experiment.task.codec.decode(test.targets[test.target_mask])
    size = len(text.replace("\n<|endoftext|>\n", " ").encode())
    bits = results["test/loss"] * results["test/targets"] / math.log(2)
    assert results["test/bits_per_byte"] == pytest.approx(bits / size, rel=0.02)


@pytest.mark.slow
def test_other_data_is_refused_in_training_and_named_in_evaluation(project):
    shutil.copy("stories.jsonl", "kept.jsonl")
    srwm_smt.train("smt/text:smoke", "run", OWN)
    write_stories(project / "stories.jsonl", STORIES[::-1])
    with pytest.raises(InputError, match=r"stories\.jsonl is not the data"):
        srwm_smt.train("smt/text:smoke", "run", OWN | {"bptt.steps": 4})
    with pytest.warns(UserWarning, match=r"The data changed.*stories\.jsonl"):
        srwm_smt.load("run").evaluate()
    assert srwm_smt.train("smt/text:smoke", "run", OWN | {"task.path": "kept.jsonl"}).results


@pytest.mark.slow
def test_an_exported_file_needs_nothing_else_and_starts_another_run(project, trained):
    run = srwm_smt.train("smt/text:smoke", "run", OWN)
    run.export(file := project.parent / "model.safetensors")
    assert str(project.parent).encode() not in file.read_bytes()
    os.chdir(project.parent)
    assert srwm_smt.load(file).evaluate() == trained[1]
    shutil.rmtree(project)
    assert srwm_smt.load(file).sample("The cat", length=9) == run.sample("The cat", length=9)
    with pytest.raises(InputError, match="from 0 to 299; got"):
        run.step([10_000])

    write_stories(project.parent / "stories.jsonl", [x.upper() for x in STORIES])
    again = OWN | {"init_from": file, "bptt.learning_rate": 0.0}
    with pytest.raises(InputError, match=r"task\.tokenizer must be 'bpe:300'"):
        srwm_smt.train("smt/text:smoke", "again", again | {"task.tokenizer": "chars"})
    tuned = srwm_smt.train("smt/text:smoke", "again", again)
    assert tuned.sample("The cat", length=9) == run.sample("The cat", length=9)


def test_an_exported_file_predicts_without_its_task(tmp_path, monkeypatch):
    def generate(rng, count):
        x = rng.integers(5, size=(count, 8))
        return smt.Sequences(x, x, x >= 0, x >= 0)

    with monkeypatch.context() as patch:
        patch.setitem(TASKS.factories, "unshared", lambda: smt.token_task(generate, 5))
        run = srwm_smt.train(recipes.own_task("unshared", length=8), tmp_path, SMALL)
        run.export(tmp_path / "model.safetensors")
    alone = srwm_smt.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(*(x.predict([[1, 4]]).probabilities for x in (run, alone)))
    assert alone.sample("1 4") == run.sample("1 4")


@pytest.mark.slow
def test_gpt2s_tokenizer_travels_in_the_file_to_a_narrow_terminal(tmp_path):
    write_stories(tmp_path / "a.jsonl")
    own = {"task.path": tmp_path / "a.jsonl", "task.tokenizer": "openai-community/gpt2"}
    run = srwm_smt.train("smt/text:smoke", tmp_path / "run", SMALL | own)
    assert run._experiment.task.codec.encode("Hello world").tolist() == [50256, 15496, 995]
    run.export(tmp_path / "model.safetensors")
    (tmp_path / "a.jsonl").unlink()
    bare = dict.fromkeys(("XDG_CACHE_HOME", "HF_HOME"), str(tmp_path / "empty"))
    bare |= {"HF_HUB_OFFLINE": "1", "PYTHONIOENCODING": "cp1252"}
    command = [sys.executable, "-m", "srwm_smt", "sample", "--prompt=雪 cat", "--length=3"]
    command += [f"--workdir={tmp_path}/model.safetensors", "--temperature=0"]
    printed = subprocess.check_output(command, env=os.environ | bare)
    expected = run.sample("雪 cat", length=3, temperature=0)
    assert printed == f"{expected}\n".encode("cp1252", "replace")
    assert printed.startswith(b"? cat")

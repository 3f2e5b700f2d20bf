"""What happens before the first step: tracing, compiling and refusing what cannot fit."""

import functools
import resource
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from ml_collections import ConfigDict

import srwm_smt
from srwm_smt import InputError, load_config
from srwm_smt.runs import rehearsal
from srwm_smt.smt import evaluation
from srwm_smt.smt import experiment as smt
from srwm_smt.training import memory
from tests.helpers import PAPERS_NEEDLE, TINY, pattern_files, write_files

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture
def smoke(tmp_path):
    def configured(name, **changes):
        own = {
            "smt/needle": TINY,
            PAPERS_NEEDLE: TINY,  # Whose teacher's memory is quadratic in the length.
            "rl/recall": {"train.steps": 2, "eval.baselines": False},
            "fewshot/fc100": {
                "data.path": write_files(tmp_path / "data", pattern_files(20, 4)),
                **{"episode.ways": 2, "episode.shots": 1, "episode.queries": 2, "core.layers": 1},
                **{"pretrain.steps": 0, "train.steps": 2},
            },
        }
        return load_config(f"{name}:smoke", own[name] | changes)

    return configured


@pytest.mark.parametrize(
    ("name", "field", "value", "what"),
    [
        ("smt/needle", "model.width", 10**6, "The model"),
        ("smt/needle", "smt.batch_size", 10**8, "A step of smt"),
        slow("smt/needle", "dmt.batch_size", 10**8, "A step of dmt"),
        slow(PAPERS_NEEDLE, "task.length", 10**5, "A step of smt"),
        slow("smt/needle", "eval.batch_size", 10**8, "The evaluation"),
        ("fewshot/fc100", "model.width", 2**20, "The model"),
        slow("fewshot/fc100", "train.batch_size", 10**9, "A step of train"),
        slow("fewshot/fc100", "eval.batch_size", 10**9, "The evaluation"),
        ("rl/recall", "model.features", 10**9, "The model"),
        slow("rl/recall", "train.batch_size", 10**9, "A step of train"),
    ],
)
def test_what_plainly_cannot_fit_is_refused_with_nothing_written(
    smoke, tmp_path, monkeypatch, name, field, value, what
):
    monkeypatch.setattr(memory, "capacity", lambda: 8e9)
    message = rf"{what} needs at least [\d,.]+ GB, and the CPU has 8.0 GB.* {field} \({value}\)"
    with pytest.raises(InputError, match=message):
        srwm_smt.train(smoke(name, **{field: value}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_compilers_count_refuses_what_the_shapes_let_through(smoke, tmp_path, monkeypatch):
    monkeypatch.setattr(rehearsal.Rehearsal, "_add", lambda self, x: self.programs.append(x))
    monkeypatch.setattr(memory, "capacity", lambda: 1e5)
    with pytest.raises(InputError, match=r"A step of smt needs .* smt.batch_size \(4\)"):
        srwm_smt.train(smoke("smt/needle"), tmp_path / "run")
    assert not (tmp_path / "run/checkpoints").exists()


@pytest.mark.slow
def test_a_limit_on_the_process_counts_and_the_command_prints_one_line(tmp_path):
    limited = f"import resource; resource.setrlimit({resource.RLIMIT_AS}, (8 * 10**9,) * 2)"
    program = f"{limited}; from srwm_smt import cli; cli.main()"
    flags = ["--config=smt/needle", f"--workdir={tmp_path}", "--config.model.width=1000000"]
    ended = subprocess.run([sys.executable, "-c", program, "train", *flags], capture_output=True)
    (line,) = ended.stderr.decode().splitlines()
    assert (ended.returncode, line[:22]) == (2, "Error: The model needs")
    assert float(line.partition(" has ")[2].split()[0]) <= 8


@pytest.mark.parametrize("allocate", [np.ones, lambda size: jnp.ones(size).block_until_ready()])
def test_an_allocation_that_fails_names_the_fields(allocate):
    config = ConfigDict({"size": 7, "least": 1})
    with (
        pytest.raises(InputError, match=r"out of memory .* Lower one of size \(7\)\.$"),
        memory.explained(config, ["size", "least"]),
    ):
        allocate(2**50)


def test_a_module_that_reads_its_own_random_numbers_is_still_built():
    class Orthogonal(nnx.Module):
        def __init__(self):
            drawn = np.asarray(jax.random.normal(jax.random.key(0), (3, 3)))
            self.w = nnx.Param(jnp.asarray(np.linalg.qr(drawn).Q))

    w = memory.built(Orthogonal, ConfigDict(), []).w[...]
    np.testing.assert_allclose(w @ w.T, np.eye(3), atol=1e-5)


@pytest.mark.parametrize(("module", "name"), [(evaluation, "batch_sums"), slow(smt, "generate")])
def test_a_fault_at_the_end_of_a_run_shows_at_its_start(smoke, tmp_path, monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: 1 / 0)
    # This task continues a prompt, so its report samples.
    (tmp_path / "book.txt").write_text("the cat sat on the mat. " * 100)
    changes = {"task.path": tmp_path / "book.txt", "model.context": 4, "smt.splits": 2}
    changes |= {"dmt.rollout": 5, "dmt.truncate": 2}
    with pytest.raises(ZeroDivisionError):
        srwm_smt.train("smt/text", tmp_path / "run", TINY | changes)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smt/needle", "fewshot/fc100", "rl/recall"])
def test_the_model_is_not_compiled_again_after_the_rehearsal(
    smoke, tmp_path, monkeypatch, caplog, capsys, name
):
    compile_all = rehearsal.Rehearsal.compile

    def compiled():
        return [x.split()[1] for x in caplog.messages if x.startswith("Compiling jit(")]

    def compile_and_forget(self):
        caplog.clear()
        compile_all(self)
        rehearsed.update(compiled())
        caplog.clear()

    rehearsed = set()
    monkeypatch.setattr(rehearsal.Rehearsal, "compile", compile_and_forget)
    with jax.log_compiles():
        srwm_smt.train(smoke(name), tmp_path / "run")
    assert "jit(step)" in rehearsed
    assert not rehearsed & set(compiled())
    assert f"Devices: 2 × CPU, JAX {jax.__version__}" in capsys.readouterr().err

"""`srwm-smt doctor` passes on a sound machine, and says what is wrong on another."""

import json
import subprocess
import sys
from email.message import Message
from importlib import metadata

import jax
import numpy as np
import pytest

from srwm_smt import bench, cli, doctor, ops
from srwm_smt.doctor import installation, kernels, training
from srwm_smt.ops import cpu, dispatch
from srwm_smt.runs import methods
from tests import cards


def by_name(rows):
    return {row["check"]: row for row in rows}


@pytest.fixture
def one_step_kernels(monkeypatch):
    """Only the quickest check of each operator's kernel."""
    monkeypatch.setattr(kernels, "LENGTH", 1)
    few = {name: kernels.checks()[name] for name in ("srwm (cpu)", "delta_rule (cpu)")}
    monkeypatch.setattr(kernels, "checks", lambda: few)
    dispatch._compiled.cache_clear()
    yield
    dispatch._compiled.cache_clear()


@pytest.mark.slow
def test_this_machine_passes(capsys):
    cli.main(["doctor", "--json"])
    record = json.loads(capsys.readouterr().out)
    rows = by_name(record["checks"])
    assert record["passed"]
    assert tuple(dict.fromkeys(row["group"] for row in rows.values())) == doctor.GROUPS
    assert all(x["status"] == "ok" for x in rows.values() if x["group"] != "installation")
    for method in ("SMT and DMT", "few-shot SRWM"):
        wide, narrow = (rows[f"{method} in {x}"]["test/loss"] for x in ("float32", "bfloat16"))
        assert wide != narrow == pytest.approx(wide, rel=0.02)
    assert rows["srwm, d = 64 (cpu)"]["error"] < 2e-5  # Far from a false alarm.
    assert rows["checkpoint round trip, BPTT"]["error"] == 0
    timings = rows["srwm, 16x50x16x16"]["timings"]
    assert [row["implementation"] for row in timings if row["total_ms"] > 0] == ["scan", "cpu"]


@pytest.mark.skipif(bool(cpu.missing()), reason="the CPU kernel is not built")
def test_a_broken_kernel_fails_and_the_next_is_still_checked(one_step_kernels, monkeypatch, capsys):
    def wrong_gradient(x, *rest, kernel=cpu.srwm, **options):
        return kernel(2 * x - jax.lax.stop_gradient(x), *rest, **options)

    monkeypatch.setattr(cpu, "srwm", wrong_gradient)
    with pytest.raises(SystemExit) as stopped:
        cli.main(["doctor", "--only=kernels"])
    assert stopped.value.code == 1
    _, _, broken, sound, _, total = capsys.readouterr().out.splitlines()
    assert [x.strip() for x in broken.split("|")[1:3]] == ["kernels: srwm (cpu)", "FAILED"]
    assert "in gradient 0 by 1.0e+00" in broken
    assert [x.strip() for x in sound.split("|")[1:3]] == ["kernels: delta_rule (cpu)", "ok"]
    assert total.startswith("1 ok, 0 with a warning, 1 failed")


def test_a_kernel_that_is_not_built_is_a_warning(one_step_kernels, monkeypatch):
    monkeypatch.setattr(cpu.library, "_load", lambda: "it was not built")
    rows = doctor.examine(["kernels"])
    assert [(x["status"], "was not built" in x["detail"]) for x in rows] == [("warning", True)] * 2
    assert doctor.passed(rows)


@pytest.mark.parametrize(
    ("field", "value", "status", "detail"),
    [
        ("Requires-Dist", "jax>=0.1", "ok", f"jax {jax.__version__}"),
        ("Requires-Dist", "jax<0.2", "failed", f"jax {jax.__version__} is outside <0.2"),
        ("Requires-Dist", "absent-package", "failed", "absent-package is missing"),
        ("Requires-Dist", 'absent-package; extra == "rl"', "ok", ""),
        ("Requires-Dist", 'jax<0.2; extra == "rl"', "warning", "The optional jax"),
        ("Requires-Dist", 'jax<0.2; python_version < "3"', "ok", ""),
        ("Requires-Python", "<3", "failed", "is outside <3"),
    ],
)
def test_versions_are_held_to_the_metadata(monkeypatch, field, value, status, detail):
    package, real = Message(), metadata.metadata
    package["Version"], package["Provides-Extra"], package[field] = "1", "rl", value
    monkeypatch.setattr(metadata, "metadata", lambda x: package if x == "srwm_smt" else real(x))
    monkeypatch.setattr(metadata, "version", lambda x: metadata.metadata(x)["Version"])
    row = by_name(doctor.examine(["installation"]))["versions"]
    assert row["status"] == status
    assert detail in row["detail"]


def test_a_card_that_jax_does_not_use_is_a_warning(monkeypatch, tmp_path):
    monkeypatch.setattr(installation, "_NVIDIA_FILES", [tmp_path])
    row = by_name(doctor.examine(["installation"]))["devices"]
    assert row["status"] == "warning"
    assert "an NVIDIA GPU that JAX does not use. JAX_PLATFORMS is 'cpu'" in row["detail"]
    with cards.as_if("T4"):
        row = by_name(doctor.examine(["installation"]))["devices"]
    assert (row["status"], row["detail"]) == ("ok", "2 × cpu, compute capability 7.5.")


def test_versions_are_reported_where_jax_cannot_be_imported():
    program = "import sys; sys.modules['jax'] = None; from srwm_smt import cli; "
    program += "cli.main(['doctor', '--json'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    rows = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    assert by_name(rows)["versions"]["versions"]["jax"] == jax.__version__
    failed = [x["group"] for x in rows if "ModuleNotFoundError" in x.get("traceback", "")]
    assert tuple(failed) == doctor.GROUPS


@pytest.mark.parametrize(("only", "message"), [("kernel", "mean 'kernels'"), ("", "at least one")])
def test_a_mistaken_group_is_named(capsys, only, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["doctor", f"--only={only}"])
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_on_a_gpu_the_runs_reach_cudnn_and_the_kernels(tmp_path):
    config = methods.resolve(training._smt())
    config.dtype = "bfloat16"
    experiment = methods.experiment(config, tmp_path)
    phase = experiment.phases()[0]
    arguments = experiment.initial_params, phase.draw(np.random.default_rng(0), 2)
    with cards.as_if("A100") as card:
        assert cards.CUDNN_CALL in card.lower(phase.loss, *arguments, jax.random.key(0)).as_text()
        for operator, config in (
            (ops.srwm, training._fewshot()),
            (ops.delta_rule, training._agent()),
        ):
            d = config.model.width // config.core.heads
            arguments = bench.random_inputs(operator.__name__, 1, 6, 1, d)
            assert ops.explain(operator, *arguments).implementation == cards.GPU_KERNEL


@pytest.mark.parametrize("count", [1, 3, 8, 12])
def test_any_count_of_devices_divides_the_batches(monkeypatch, count):
    monkeypatch.setattr(jax, "device_count", lambda: count)
    for config in map(methods.resolve, (training._smt(), training._fewshot(), training._agent())):
        assert all(config[x].batch_size % count == 0 for x in methods.phase_names(config))

"""The commands as absl apps, and how they set up their process."""

import json
import os
import subprocess
import sys
from unittest import mock

import jax
import pytest

from srwm_smt import InputError, allocator, cli, config, load_config
from srwm_smt.cli import cores
from tests.helpers import TINY

BPTT = TINY | {"method": "bptt"}
FLAGS = "# A comment\n--config=smt/needle:smoke\n\n--config.seed=3\n--config.smt.steps=5\n"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(FLAGS, "utf-8"), *((FLAGS.replace("\n", "\r\n"), x) for x in ("utf-8-sig", "utf-16"))],
)
def test_a_flag_file_holds_overrides_and_a_later_flag_wins(tmp_path, capsys, text, encoding):
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    cli.main(["configs", "--config.seed=1", f"--flagfile={tmp_path}/flags", "--config.smt.steps=7"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["seed"], printed["smt"]["steps"], printed["smt"]["batch_size"]) == (3, 7, 16)


def test_a_flag_file_may_include_another(tmp_path, capsys):
    (tmp_path / "inner").write_text(FLAGS)
    (tmp_path / "outer").write_text(f"--flagfile={tmp_path}/inner\n--config.seed=4")
    cli.main(["configs", "--flagfile", f"{tmp_path}/outer"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["seed"], printed["smt"]["steps"]) == (4, 5)


@pytest.mark.parametrize("content", [None, "--x=Café".encode("cp1252"), b"--flagfile=flags"])
def test_a_flag_file_that_cannot_be_read_is_named(tmp_path, capsys, content, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if content:
        (tmp_path / "flags").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        cli.main(["configs", f"--flagfile={tmp_path}/flags"])
    assert "--flagfile cannot be read" in capsys.readouterr().err


def test_jaxs_flags_take_effect():
    try:
        cli.main(["configs", "--jax_default_matmul_precision=highest"])
        assert jax.config.jax_default_matmul_precision == "highest"
    finally:
        jax.config.update("jax_default_matmul_precision", None)


NAN_LOSS = """
import jax.numpy as jnp
from srwm_smt import cli
from srwm_smt.training.additions import Additions
to, nan = Additions.to, Additions(extra_loss=lambda _, x, __: jnp.log(-1.0 - x.inputs.sum()))
Additions.to = lambda _, *phase: to(nan, *phase)
cli.main()
"""


@pytest.mark.slow
def test_a_command_uses_every_core_and_jax_debug_nans_finds_the_operation(tmp_path):
    flags = ["--config=smt/needle", *(f"--config.{k}={v}" for k, v in BPTT.items())]
    flags += [f"--workdir={tmp_path}", "--jax_debug_nans", "--jax_disable_most_optimizations"]
    command = [sys.executable, "-c", NAN_LOSS, "train", *flags]
    printed = subprocess.run(command, capture_output=True, text=True).stderr
    count = cores.device_count([load_config("smt/needle", BPTT)], len(os.sched_getaffinity(0)))
    assert f"Devices: {count} × CPU" in printed
    assert "FloatingPointError" in printed
    assert 'File "<string>", line 5' in printed


@pytest.mark.parametrize(
    ("changes", "available", "count"),
    [
        ([{}], 1, 1),
        ([{}], 2, 2),
        ([{}], 6, 4),
        ([{}], 64, 8),
        ([{"dmt.batch_size": 7}], 2, 1),
        ([{"smt.accumulate": 8}], 8, 2),
        ([{"bptt.batch_size": 7}], 2, 2),
        ([{}, {"smt.batch_size": 6}], 8, 2),
    ],
)
def test_the_cpu_is_split_as_far_as_cores_and_batches_allow(changes, available, count):
    assert cores.device_count([load_config("smt/needle", x) for x in changes], available) == count


def test_the_cpu_stays_whole_for_a_vision_net():
    assert cores.device_count([load_config("fewshot/omniglot")], 8) == 1


@pytest.mark.parametrize(
    ("platforms", "plugins", "is_tuned"),
    [
        ("", [], True),
        ("", ["xla_cuda12"], False),
        ("cpu", ["xla_cuda12"], True),
        ("tpu", [], False),
    ],
)
def test_the_allocator_is_tuned_only_for_a_cpu(monkeypatch, platforms, plugins, is_tuned):
    monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": platforms})
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(allocator.importlib.metadata, "entry_points", lambda group: plugins)
    monkeypatch.setattr(allocator.importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(allocator.ctypes, "CDLL", library := mock.Mock())
    allocator.keep_freed_memory()
    assert library.return_value.mallopt.called == is_tuned


@pytest.mark.parametrize(("text", "steps"), [("", []), ("4", [4]), ("9-11", [9, 10, 11])])
def test_profile_steps_name_both_ends(text, steps):
    assert list(config.profiled_steps(load_config("smt/needle", {"profile_steps": text}))) == steps


@pytest.mark.parametrize("text", ["0", "5-4", "3,6", "3:6", "-2", "true"])
def test_other_profile_steps_are_refused(text):
    with pytest.raises(InputError, match="profile_steps must be a step or FIRST-LAST"):
        config.profiled_steps(load_config("smt/needle", {"profile_steps": text}))


@pytest.mark.parametrize("name", ["smt/sequences", "smt/series", "smt/tokens", "fewshot/features"])
def test_a_config_that_waits_for_its_data_prints_its_fields(name, capsys):
    cli.main(["configs", name])
    assert json.loads(capsys.readouterr().out)["seed"] == 0
    with pytest.raises(SystemExit):
        cli.main(["configs", name, "--config.seed=-1"])

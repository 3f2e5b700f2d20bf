"""The bounds, the locks and the extras agree, and the installer follows pip's settings."""

import os
import sys
import tomllib
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from srwm_smt import InputError
from srwm_smt.data import tfds
from tests.helpers import ROOT
from tools import environments

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EXTRAS = PROJECT["project"]["optional-dependencies"]


def parsed(lines):
    requirements = (Requirement(x) for x in lines if x and not x.startswith("#"))
    return {canonicalize_name(x.name): x.specifier for x in requirements}


def pins(python):
    lock = parsed(environments.LOCKS[python].read_text().splitlines())
    return {name: str(pin).removeprefix("==") for name, pin in lock.items()}


BOUNDS = parsed((ROOT / "requirements.txt").read_text().splitlines())


def bound(name, operator):
    return next((x.version for x in BOUNDS[name] if x.operator == operator), None)


@pytest.mark.parametrize("python", environments.LOCKS)
def test_a_lock_pins_every_requirement_within_its_bounds_and_names_no_index(python):
    wanted, locked = BOUNDS | parsed(EXTRAS["dev"] + EXTRAS["rl"] + EXTRAS["tfds"]), pins(python)
    del wanted["srwm-smt"]
    assert not [x for x in wanted if x not in locked or locked[x] not in wanted[x]], "make lock"
    assert "://" not in environments.LOCKS[python].read_text()


@pytest.mark.parametrize("name", ["jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "chex"])
def test_an_upper_bound_is_the_release_that_the_newest_lock_tests(name):
    assert bound(name, "<=") == pins("3.12")[name]


def test_the_kernel_is_built_with_the_oldest_jaxlibs_headers():
    _, oldest, later = map(Requirement, PROJECT["build-system"]["requires"])
    assert str(oldest.specifier) == f"=={bound('jaxlib', '>=')}"
    assert str(later.specifier) == f"<={bound('jaxlib', '<=')}"


@pytest.mark.parametrize("read", [tfds.prepare, tfds.reader, tfds.text_tokens])
@pytest.mark.parametrize("module", [None, types.SimpleNamespace(__version__="4.9.9")])
def test_a_user_with_no_usable_tfds_is_told_the_extra(read, module, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", module)
    with pytest.raises(InputError, match=r'pip install "\.\[tfds\]"'):
        read("tfds:absent", tmp_path)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs with stand-ins for uv and `pip install`. Gives the calls that they saw."""

    def run(settings, uv_status=0):
        for name in [x for x in os.environ if x.startswith(("PIP_", "UV_"))]:
            monkeypatch.delenv(name)
        (tmp_path / "pip.conf").write_text(settings)
        monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        scripts = {
            "uv": f'echo "uv $UV_DEFAULT_INDEX" >>"{tmp_path}/calls"; exit {uv_status}',
            "python": f'[ $3 = config ] && exec "{sys.executable}" "$@"\n'
            f'echo "pip $5" >>"{tmp_path}/calls"',
        }
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        environments.install(tmp_path / "python", "chex")
        return (tmp_path / "calls").read_text().splitlines()

    return run


def test_uv_gets_the_index_that_pip_would_use_and_pip_serves_if_it_fails(install):
    settings = "[install]\nindex-url=file:///near\n[global]\nindex-url=file:///far\n"
    assert install(settings, uv_status=1) == ["uv file:///near", "pip chex"]


def test_pip_is_not_run_once_uv_has_installed(install):
    assert install("[install]\nindex-url=file:///near\n") == ["uv file:///near"]


def test_uv_is_not_used_where_pip_may_ask_no_index(install):
    assert install("[global]\nno-index=true\n") == ["pip chex"]


def test_each_python_gets_its_lock():
    expected = "python3.11.txt" if sys.version_info < (3, 12) else "newest.txt"
    assert environments.lock_for(Path(sys.executable)).name == expected

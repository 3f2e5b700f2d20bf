import os
import signal
from pathlib import Path

import pytest

from tests import groups

os.environ["JAX_PLATFORMS"] = os.environ.get("SRWM_SMT_TEST_PLATFORMS") or "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax

# Under nohup or in a background job these are ignored, and the processes of tests would inherit it.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
# Every test of the trainer is then a test of data parallelism.
jax.config.update("jax_num_cpu_devices", 2)
# Most tests spend far longer compiling than running.
jax.config.update("jax_disable_most_optimizations", True)
# XLA's older CPU emitters compile three times as fast. XLA aborts on a flag that it has dropped.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    text = "Leave out the slow tests of each group in tests/groups.py that is not due."
    parser.addoption("--changed", action="store_true", help=text)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--changed"):
        resting = groups.GROUPS.keys() - groups.due()
        files = {file for name in resting for file in groups.files(groups.GROUPS[name].tests)}
        left_out = {x for x in items if x.path in files and {"slow", "study"} & set(x.keywords)}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def optimized():
    """For a test that trains for long enough to need fast code."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Many tests compile the same training step. Each worker's folder lies in the session's.
        own = tmp_path_factory.getbasetemp()
        shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
        jax.config.update("jax_compilation_cache_dir", str(shared / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        yield


@pytest.fixture(autouse=True)
def _plain_allocator(monkeypatch):
    """A command that a test calls would otherwise stop the worker from ever freeing memory."""
    for module in ("cores", "commands"):
        monkeypatch.setattr(f"srwm_smt.cli.{module}.keep_freed_memory", lambda **options: None)


@pytest.fixture(scope="session")
def real_data():
    """Gives the data folder, or skips the test unless that holds these subfolders."""

    def holding(*names):
        folder = os.environ.get("SRWM_SMT_DATA_DIR")
        if not folder or not all((Path(folder) / name).is_dir() for name in names):
            pytest.skip(f"needs real data: set SRWM_SMT_DATA_DIR to a folder that holds {names}")
        return Path(folder)

    return holding


@pytest.fixture(scope="session")
def tinystories(real_data):
    return real_data("tinystories") / "tinystories"


@pytest.fixture(scope="session")
def envpool():
    """The module; it skips the test unless ProcGen can run."""
    from srwm_smt import InputError
    from srwm_smt.rl import pools

    try:
        pools.spec("MazeEasy-v0")
    except InputError as error:
        pytest.skip(str(error))
    return pools._envpool()

import os
import re
import signal
from pathlib import Path

import pytest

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

# The reasons for a skip that no installation cures: the hardware, and the JAX that is locked.
_NOT_APPLICABLE = re.compile(
    r"this processor has no |no avx\d+ kernels here|the default device is not a CPU"
    r"|needs a later Mosaic GPU interpreter"
)


def pytest_addoption(parser):
    text = "Fail a test that would skip for want of data, a package or a program."
    parser.addoption("--require-all", action="store_true", help=text)


def _skip_as_failure(report, config):
    if config.getoption("--require-all") and report.skipped and not hasattr(report, "wasxfail"):
        *_, reason = report.longrepr
        if not _NOT_APPLICABLE.search(reason):
            report.outcome, report.longrepr = "failed", f"--require-all forbids this. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _skip_as_failure((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_as_failure((yield), collector.config)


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


@pytest.fixture(autouse=True, scope="session")
def _empty_charts():
    """Drawing takes seconds a report, so only slow tests do it. Gives the function that draws."""
    from srwm_smt.reports import charts

    with pytest.MonkeyPatch.context() as patch:
        draws = charts.plot
        patch.setattr(charts, "plot", lambda *_: "data:,")
        yield draws


@pytest.fixture(autouse=True)
def _charts_if_slow(request, monkeypatch, _empty_charts):
    if request.node.get_closest_marker("slow"):
        monkeypatch.setattr("srwm_smt.reports.charts.plot", _empty_charts)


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
    from srwm_smt.environments import pools

    try:
        pools.spec("MazeEasy-v0")
    except InputError as error:
        pytest.skip(str(error))
    return pools._envpool()

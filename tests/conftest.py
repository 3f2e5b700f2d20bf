import os
from pathlib import Path

import pytest

os.environ["JAX_PLATFORMS"] = os.environ.get("SRWM_SMT_TEST_PLATFORMS") or "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import jax

# Every test of the trainer is then a test of data parallelism.
jax.config.update("jax_num_cpu_devices", 2)


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        # Many tests compile the same training step.
        jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
        yield


@pytest.fixture(scope="session")
def tinystories():
    folder = Path(os.environ.get("SRWM_SMT_DATA_DIR", "")) / "tinystories"
    if not os.environ.get("SRWM_SMT_DATA_DIR") or not folder.is_dir():
        pytest.skip("needs real data: set SRWM_SMT_DATA_DIR to a folder that holds tinystories/")
    return folder

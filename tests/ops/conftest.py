from unittest import mock

import jax
import pytest
from jax.experimental.pallas import tpu as pltpu

from srwm_smt.errors import InputError
from srwm_smt.ops import cpu, dispatch, selection
from srwm_smt.ops.cpu import rows

# Reads out of bounds raise, and memory that was never written holds NaN.
STRICT = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)


def forget_compiled():
    """A trace holds the instruction set that it was made with."""
    dispatch._compiled.cache_clear()
    rows._compiled.cache_clear()


@pytest.fixture
def own_registry():
    """The operators by name. What a test registers is forgotten after it."""
    with mock.patch.dict(selection.OPERATORS) as operators, mock.patch.dict(selection.failed):
        yield operators


@pytest.fixture
def use(monkeypatch, capfd):
    """Turns an implementation's name, or "cpu/<instruction set>", into an operator's options.

    It skips where this machine cannot run that. A Pallas kernel runs in an interpreter, unless
    the default device is its own. The strict one cannot run under `jax.checkpoint`, and under
    `shard_map` it hangs unless there is a core for each device.
    """

    def choose(name, strict=True):
        implementation, _, instruction_set = name.partition("/")
        if implementation.startswith("pallas_"):
            native = jax.default_backend() == ("tpu" if name == "pallas_tpu" else "gpu")
            interpreter = STRICT if strict and name == "pallas_tpu" else True
            return {"implementation": implementation, "interpret": not native and interpreter}
        if implementation == "cpu":
            if jax.default_backend() != "cpu":
                pytest.skip("the default device is not a CPU")
            monkeypatch.setenv("SRWM_SMT_MAX_ISA", instruction_set)
            try:
                chosen = cpu.instruction_set()
            except InputError as error:
                pytest.skip(str(error))
            if instruction_set and chosen != instruction_set:
                pytest.skip(f"this processor has no {instruction_set}")
            forget_compiled()
        return {"implementation": implementation}

    yield choose
    forget_compiled()
    pltpu.reset_tpu_interpret_mode_state()
    assert "RACE DETECTED" not in capfd.readouterr().out  # Some JAX versions only print it.

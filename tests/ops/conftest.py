import pytest

from srwm_smt.errors import InputError
from srwm_smt.ops import api, cpu


@pytest.fixture
def use(monkeypatch):
    """Turns "scan" or "cpu/<instruction set>" into an `implementation`, or skips."""

    def choose(name):
        implementation, _, instruction_set = name.partition("/")
        if implementation != "cpu":
            return implementation
        monkeypatch.setenv("SRWM_SMT_MAX_ISA", instruction_set)
        try:
            chosen = cpu.instruction_set()
        except InputError as error:
            pytest.skip(str(error))
        if instruction_set and chosen != instruction_set:
            pytest.skip(f"this processor has no {instruction_set}")
        api._compiled.cache_clear()
        return implementation

    yield choose
    api._compiled.cache_clear()

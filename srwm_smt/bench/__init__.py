"""Times operators and checks their numbers: the built-in ones, or your own."""

from srwm_smt.allocator import keep_freed_memory
from srwm_smt.bench.suite import machine, run
from srwm_smt.bench.tables import table
from srwm_smt.bench.timing import compare
from srwm_smt.ops.parity import check_parity, random_inputs

__all__ = [
    "check_parity",
    "compare",
    "keep_freed_memory",
    "machine",
    "random_inputs",
    "run",
    "table",
]

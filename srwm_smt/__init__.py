"""Recurrent and self-modifying memories in JAX: the SRWM, and training by SMT and DMT."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from srwm_smt import bench, nn, ops, smt
    from srwm_smt.config import load_config
    from srwm_smt.data.prepare import prepare_data
    from srwm_smt.errors import DivergenceError, InputError
    from srwm_smt.reports import report
    from srwm_smt.runs.launch import train
    from srwm_smt.runs.run import Run, load
    from srwm_smt.sweeps import sweep

__version__ = "0.1.0"
__all__ = [
    "DivergenceError",
    "InputError",
    "Run",
    "bench",
    "load",
    "load_config",
    "nn",
    "ops",
    "prepare_data",
    "report",
    "smt",
    "sweep",
    "train",
]

_HOMES = {
    "DivergenceError": "errors",
    "InputError": "errors",
    "Run": "runs.run",
    "load": "runs.run",
    "load_config": "config",
    "prepare_data": "data.prepare",
    "report": "reports",
    "sweep": "sweeps",
    "train": "runs.launch",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and `ops` do not wait for the trainer's libraries.
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

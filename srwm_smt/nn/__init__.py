"""Flax NNX modules. They own parameters only: states and random keys travel as arguments.

Axis letters: B batch, T time, D width, H heads, d head size.
"""

from srwm_smt.nn.core import Core
from srwm_smt.nn.cores import (
    LSTM,
    SRWM,
    DeltaNet,
    FakeSR,
    Feedforward,
    SRDeltaNet,
    register_core,
)

__all__ = [
    "LSTM",
    "SRWM",
    "Core",
    "DeltaNet",
    "FakeSR",
    "Feedforward",
    "SRDeltaNet",
    "register_core",
]

"""Flax NNX modules. They own parameters only: states and random keys travel as arguments.

Axis letters: B batch, T time, D width, H heads, d head size.
"""

from srwm_smt.nn.basic import dropout
from srwm_smt.nn.causal_transformer import CausalTransformer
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
    "CausalTransformer",
    "Core",
    "DeltaNet",
    "FakeSR",
    "Feedforward",
    "SRDeltaNet",
    "dropout",
    "register_core",
]

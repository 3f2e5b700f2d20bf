"""Flax NNX modules. They own parameters only: states and random keys travel as arguments.

Axis letters: B batch, T time, D width, H heads, d head size.
"""

from srwm_smt.nn.baselines import LSTM, Feedforward
from srwm_smt.nn.basic import dropout
from srwm_smt.nn.causal_transformer import CausalTransformer
from srwm_smt.nn.core import Core, Writes
from srwm_smt.nn.cores import register_core
from srwm_smt.nn.fast_weights import SRWM, DeltaNet, FakeSR, SRDeltaNet
from srwm_smt.nn.functional import as_functions, load_state, save_state
from srwm_smt.nn.gated_delta import GatedDeltaNet

__all__ = [
    "LSTM",
    "SRWM",
    "CausalTransformer",
    "Core",
    "DeltaNet",
    "FakeSR",
    "Feedforward",
    "GatedDeltaNet",
    "SRDeltaNet",
    "Writes",
    "as_functions",
    "dropout",
    "load_state",
    "register_core",
    "save_state",
]

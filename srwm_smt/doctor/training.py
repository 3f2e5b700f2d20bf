"""A few steps and an evaluation of each method, and a run that stops, resumes and is exported."""

import functools
import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from srwm_smt.config import load_config
from srwm_smt.data import folders
from srwm_smt.doctor import Check, Row
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs.launch import train
from srwm_smt.runs.run import load
from srwm_smt.training import mesh, parameters

_STEPS = 4
_CLASSES, _IMAGES_A_CLASS = 25, 8


def checks() -> dict[str, Check]:
    methods = {"SMT and DMT": _smt, "few-shot SRWM": _fewshot, "IMPALA with DeltaNet": _agent}
    found: dict[str, Check] = {
        f"{name} in {dtype}": functools.partial(_trained, config, dtype)
        for name, config in methods.items()
        for dtype in ("float32", "bfloat16")
    }
    return found | {"checkpoint round trip, BPTT": _round_trip}


def _batch_size() -> int:
    return mesh.rounded_up(8)


def _phases(*names: str, steps: int = _STEPS) -> dict[str, Any]:
    fields = {"steps": steps, "batch_size": _batch_size(), "eval_every": 0}
    return {f"{name}.{field}": x for name in names for field, x in fields.items()}


def _needle(overrides: dict[str, Any]) -> ConfigDict:
    sizes = ("batch_size", "valid_sequences", "test_sequences")
    overrides = overrides | {f"eval.{name}": _batch_size() for name in sizes}
    return load_config("smt/needle:smoke", overrides)


def _smt() -> ConfigDict:
    # Enough keys for cuDNN's attention, and an odd count in both the encoder and the decoder.
    return _needle({"task.length": 65, "smt.future": 66} | _phases("smt", "dmt"))


def _fewshot() -> ConfigDict:
    overrides = {"data.path": _patterns(), "pretrain.steps": 0, "vision.frozen": False}
    overrides |= {"core.layers": 1, "model.width": 32, "eval.batch_size": 4 * _batch_size()}
    return load_config("fewshot/omniglot:smoke", overrides | _phases("train"))


def _agent() -> ConfigDict:
    overrides = {"core.name": "deltanet", "model.width": 32, "eval.baselines": False}
    return load_config("rl/recall:smoke", overrides | _phases("train"))


def _patterns() -> Path:
    """A small folder of images. It is kept, or each call would leave another decoded copy."""
    folder = folders.cache_dir() / "doctor_images"
    if not folder.exists():
        rng = np.random.default_rng(0)
        with folders.written_aside(folder) as partial:
            for label in range(_CLASSES):
                (partial / str(label)).mkdir(parents=True)
                blocks = rng.integers(200, size=(4, 4)).repeat(4, 0).repeat(4, 1)
                for i in range(_IMAGES_A_CLASS):
                    pixels = (blocks + rng.integers(56, size=blocks.shape)).astype(np.uint8)
                    Image.fromarray(pixels).save(partial / str(label) / f"{i}.png")
    return folder


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _trained(config: Callable[[], ConfigDict], dtype: str) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        # `train` itself raises on a loss or a gradient that is not finite.
        results = train(config(), folder, {"dtype": dtype}).results or {}
        lines = RunFolder.at(folder).read_metrics()
    _require(results["finished"], f"It stopped at step {results['step']}.")
    norms = [x for line in lines for name, x in line.items() if name.endswith("gradient_norm")]
    _require(any(norms), "Every gradient was zero.")
    name = "test/loss" if "test/loss" in results else "test/score"
    _require(math.isfinite(results[name]), f"{name} is {results[name]}.")
    return {"detail": f"{results['step']} steps, {name} {results[name]:.4f}.", name: results[name]}


def _round_trip() -> Row:
    """A GPU may sum in another order each time, so the two runs need only agree closely."""
    overrides = {"method": "bptt", "task.length": 8, "core.name": "srwm", "core.layers": 1}
    config = _needle(overrides | {"log_every": 1} | _phases("bptt", steps=30))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        whole = train(config, folder / "whole")
        stopped = train(config, folder / "parts", {"time_budget_seconds": 1e-9}).results or {}
        _require(not stopped["finished"], "The time budget did not stop the run.")
        resumed = train(config, folder / "parts")
        resumed.export(folder / "model.safetensors")
        runs = whole, resumed, load(folder / "parts"), load(folder / "model.safetensors")
        expected, found, *reopened = (
            np.concatenate([np.ravel(x) for x in jax.tree.leaves(parameters.split(run.model)[0])])
            for run in runs
        )
    _require(all(np.array_equal(x, found) for x in reopened), "Loading changed the weights.")
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    _require(error < 1e-3, f"Resumed and uninterrupted runs' weights differ by {error:.0e}.")
    how = f"to {error:.0e}" if error else "bit for bit"
    detail = f"Resumed from step {stopped['step']}, it matches an uninterrupted run {how}."
    return {"detail": detail, "error": error}

"""The runs in tests/formats/COMMIT: how each is trained, and what is asked of it.

    python -m tests.stored FOLDER    # with a release installed, writes that release's runs

Each run is stopped after its first step and exported. answers.json has its outputs, its results,
and the results that the same release reached on resuming it.
"""

import contextlib
import datetime
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import srwm_smt

_NETWORKS = {f"model.{name}_layers": 1 for name in ("encoder", "decoder", "updater")}
_NETWORKS |= {"model.width": 8, "model.heads": 1, "model.head_size": 4, "model.memory_tokens": 1}
_STEPS = {f"{x}.{k}": n for x in ("smt", "dmt") for k, n in (("steps", 2), ("batch_size", 4))}
_LSTM = {"method": "bptt", "core.name": "lstm", "core.layers": 1, "model.width": 8}
_LSTM |= {"bptt.steps": 4, "bptt.batch_size": 4}
_SERIES = {"task.path": "data/shops.csv", "task.series": "shop", "task.history": 12}
_SERIES |= {"task.horizon": 3, "task.length": 4}
_TEXT = {"task.path": "data/stories.txt", "task.tokenizer": "bpe:270", "task.length": 16}
_BITS = np.arange(200)[None] ** 2 // 7 % 2


def _wave(seed, *shape):
    """The same numbers under any NumPy."""
    return np.sin((seed + 1.7) * np.arange(np.prod(shape)) ** 1.3).reshape(shape)


def _sums():
    inputs = [_wave(seed, 24, 6, 2) for seed in range(3)]
    inputs[0][:2] = inputs[2][:2]  # Which the release trained on.
    return [(x, x.sum((1, 2))) for x in inputs]


def _labels():
    return [(_wave(seed, 150, 6, 2), np.array([3, 1, -1] * 50)) for seed in range(3)]


def _intervals(run, inputs):
    found = run.predict(inputs)
    times = {name: list(map(str, x)) for name, x in (found.times or {}).items()}
    return {"numbers": np.array(found[:3]).tolist(), "text": times}


def _classes(run, inputs):
    found = run.predict(inputs)
    return {"numbers": found.probabilities.tolist(), "text": found.value.tolist()}


def _text(run):
    numbers = _classes(run, [[5, 260, 97, 3]])["numbers"][0][-1]
    return {"numbers": numbers, "text": run.sample("The cat", length=6, temperature=0)}


def _actions(run):
    state, found = None, []
    for t in range(30):
        *outputs, state = run.step(_wave(t, 1, 45).round() ** 2, [0.0], [t], state=state)
        found.append(np.concatenate([np.ravel(x) for x in outputs]).tolist())
    return {"numbers": found, "text": ""}


class Case(NamedTuple):
    config: str
    overrides: dict
    ask: Callable
    data: Callable = lambda: None

    def train(self, workdir, **more):
        return srwm_smt.train(self.config, workdir, self.overrides | more, data=self.data())


CASES = {
    "series": Case(
        "smt/series:smoke", _NETWORKS | _STEPS | _SERIES, lambda x: _intervals(x, "data/shops.csv")
    ),
    "text": Case("smt/text:smoke", _LSTM | _TEXT, _text),
    "arrays": Case(
        "smt/sequences:smoke", _NETWORKS | _STEPS, lambda x: _intervals(x, _wave(5, 2, 6, 2)), _sums
    ),
    "labels": Case("smt/sequences:smoke", _LSTM, lambda x: _classes(x, _wave(5, 4, 6, 2)), _labels),
    "rows": Case(
        "smt/vectors:smoke",
        _LSTM | {"task.path": "data/rows.npy"},
        lambda x: _intervals(x, _wave(5, 1, 6, 2)),
    ),
    "formal": Case(
        "formal/parity:smoke",
        {"model.width": 8, "core.ff_width": 8, "bptt.steps": 4},
        lambda x: _classes(x, _BITS),
    ),
    "muon": Case(
        "smt/needle_long:smoke",
        _NETWORKS | _STEPS | {"task.length": 8, "dmt.block": 4, "pretrain.batch_size": 4},
        lambda x: _classes(x, [[3, 0, 7, 5, 0]]),
    ),
    "gymnasium": Case("rl/gymnasium:smoke", {"env.name": "Blackjack-v1"}, _actions),
}


def _write_data(folder):
    folder.mkdir()
    days = [datetime.date(2024, 1, 1) + datetime.timedelta(i) for i in range(110)]
    rows = [
        f"{day}T00:00+01:00,{shop},{i},{size * (2 + x):.3f}"
        for shop, size in (("kiosk", 1), ("store", 500))
        for i, (day, x) in enumerate(zip(days, _wave(0, 110), strict=True))
        if day.weekday() < 5
    ]
    (folder / "shops.csv").write_text("\n".join(["day,shop,id,sales", *rows]) + "\n")
    (folder / "stories.txt").write_text("".join(f"The cat sat on mat {i}.\n" for i in range(100)))
    np.save(folder / "rows.npy", _wave(0, 40, 7, 2).astype(np.float32))


def write(folder):
    jax.config.update("jax_num_cpu_devices", 2)
    answers = {}
    Path(folder).mkdir()
    with contextlib.chdir(folder):
        _write_data(Path("data"))
        for name, case in CASES.items():
            run = case.train(name, time_budget_seconds=1e-9)
            run.export(f"{name}.safetensors")
            resumed = case.train(shutil.copytree(name, "resumed")).results
            answers[name] = case.ask(run) | {"results": run.results, "resumed": resumed}
            for unread in ("resumed", f"{name}/tensorboard"):
                shutil.rmtree(unread)
            for unread in ("report.html", ".lock"):
                Path(name, unread).unlink()
        Path("answers.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    write(sys.argv[1])

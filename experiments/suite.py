"""Trains smt/sequences with no override on tasks of long memory, and then BPTT alone for as long.

    python experiments/suite.py --workdir=runs/suite --tasks=retrieval,adding --seeds=1,2,3
    python experiments/suite.py --workdir=runs/long --tasks=retrieval,adding --length=2048
    python experiments/suite.py --workdir=runs/real --tasks=shakespeare,etth1,mnist

Each line that it prints is one task and seed. Times are the processor's, summed over its cores, and
include compiling. Under `taskset -c 0` they are also the clock's.
"""

import functools
import gzip
import json
import resource
import time
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging

import srwm_smt

Pair = tuple[np.ndarray, np.ndarray]

_HELD_OUT = {"valid": 512, "test": 1024}
_TRAINING, _TRAINING_IF_LONG = 30_000, 8_000
_PROBE = 200  # The steps of BPTT from which its budget is worked out.


def copy(rng: np.random.Generator, count: int, length: int, direction: int = 1) -> Pair:
    """The sequences of smt/copy. A step with no target has the label −1."""
    string = rng.integers(1, 17, (count, length // 2))
    stream = np.hstack([string, np.zeros((count, 1), int), string[:, ::direction]])
    return stream[:, :-1], np.where(np.arange(length) < length // 2, -1, stream[:, 1:])


def stack(rng: np.random.Generator, count: int, length: int) -> Pair:
    """The sequences of smt/stack: a symbol is pushed, or a 0 pops one, to a depth of 10."""
    inputs, targets = rng.integers(1, 5, (count, length)), np.full((count, length), -1)
    for x, y, coins in zip(inputs, targets, rng.random((count, length)), strict=True):
        held = []
        for t, coin in enumerate(coins):
            if len(held) == 10 or (held and coin < 0.5):
                x[t], y[t] = 0, held.pop()
            else:
                held.append(x[t])
    return inputs, targets


def retrieval(rng: np.random.Generator, count: int, length: int) -> Pair:
    """The sequences of smt/needle, with one label each."""
    inputs = rng.integers(1, 17, (count, length))
    rows, where = np.arange(count), rng.integers(1, length // 2, count)
    inputs[rows, where - 1] = inputs[:, -1] = 0
    return inputs, inputs[rows, where]


def adding(rng: np.random.Generator, count: int, length: int) -> Pair:
    """The sum of two marked values, one in each half (Hochreiter and Schmidhuber, 1997)."""
    values, markers = rng.random((count, length), np.float32), np.zeros((count, length), np.float32)
    for half in ((0, length // 2), (length // 2, length)):
        markers[np.arange(count), rng.integers(*half, size=count)] = 1
    return np.stack([values, markers], -1), (values * markers).sum(1)


def order(rng: np.random.Generator, count: int, length: int) -> Pair:
    """Which of two symbols stands at each of three places among distractors (the same paper)."""
    inputs, bits = rng.integers(2, 6, (count, length)), rng.integers(2, size=(3, count))
    for tenth, bit in zip((1, 3, 6), bits, strict=True):
        where = rng.integers(tenth * length // 10, (tenth + 1) * length // 10, count)
        inputs[np.arange(count), where] = bit
    return inputs, np.array([4, 2, 1]) @ bits


def noisy_mnist(rng: np.random.Generator, count: int, length: int) -> Pair:
    """A digit's 28 standardised rows, and then noise (Chang et al., 2019)."""
    pixels, labels = mnist("train")
    rows = rng.permutation(len(labels))[:count]
    inputs = rng.standard_normal((count, length, 28), np.float32)
    inputs[:, :28] = (pixels[rows] - pixels.mean()) / pixels.std()
    return inputs, labels[rows]


def unequal(rng: np.random.Generator, count: int, length: int) -> Pair:
    """Retrieval in sequences of every length from a quarter of `length` up."""
    inputs, labels = np.empty(count, object), np.empty(count, int)
    for row, own in enumerate(rng.integers(length // 4, length + 1, count)):
        (inputs[row],), (labels[row],) = retrieval(rng, 1, own)
    return inputs, labels


def delayed_copy(rng: np.random.Generator, count: int, length: int) -> Pair:
    """Ten symbols among eight, blanks, and a signal to repeat them (Arjovsky et al., 2016)."""
    inputs, targets = np.zeros((count, length), int), np.full((count, length), -1)
    inputs[:, :10] = targets[:, -10:] = rng.integers(1, 9, (count, 10))
    inputs[:, -11] = 9
    return inputs, targets


def mnist(part: str) -> Pair:
    """The images [N, 28, 28] and the labels of "train" or "t10k"."""
    folder = srwm_smt.prepare_data("mnist")
    pixels, labels = (_idx(folder / f"{part}-{x}-ubyte.gz") for x in ("images-idx3", "labels-idx1"))
    return pixels, labels


def _idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">i4", count=content[3], offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


TASKS = {
    "retrieval": (retrieval, 256),
    "adding": (adding, 200),
    "order": (order, 256),
    "noisy_mnist": (noisy_mnist, 256),
    "copy": (copy, 64),
    "reversed": (functools.partial(copy, direction=-1), 64),
    "stack": (stack, 64),
    "unequal": (unequal, 400),
    "delayed_copy": (delayed_copy, 220),
}

_METRICS = {"adding": "squared_error", "shakespeare": "loss", "mnist": "loss", "etth1": "mse"}

_WORKDIR = flags.DEFINE_string("workdir", "runs/suite", "The folder for the runs.")
_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Of these, or bundled configs of smt/.")
_LENGTH = flags.DEFINE_integer("length", 0, "Steps in a sequence. 0 takes each task's own.")
_SEEDS = flags.DEFINE_list("seeds", "1", "Of the data and of the runs.")
_BASELINE = flags.DEFINE_bool("baseline", True, "Also trains by BPTT alone.")


def splits(task: str, seed: int, length: int = 0) -> dict[str, Pair]:
    """What `train` takes as `data`."""
    make, usual = TASKS[task]
    counts = _HELD_OUT | {"train": _TRAINING if (length or usual) < 1000 else _TRAINING_IF_LONG}
    made = make(np.random.default_rng(seed), sum(counts.values()), length or usual)
    parts = (np.split(x, np.cumsum([*counts.values()])[:-1]) for x in made)
    return dict(zip(counts, zip(*parts, strict=True), strict=True))


def timed(config: str, folder: Path, overrides: dict[str, Any], data: Any) -> dict[str, Any]:
    """A run's results with its seconds and BPTT's steps a second, which are kept beside it."""
    kept, logged = folder.with_suffix(".json"), []
    if kept.exists():
        return json.loads(kept.read_text("utf-8"))
    if folder.exists():
        raise app.UsageError(f"A resumed run cannot be timed. Remove {folder}.")

    def note(metrics: dict[str, float], step: int) -> None:
        if "bptt/loss" in metrics:
            logged.append((step, time.process_time()))

    start = time.process_time()
    run = srwm_smt.train(config, folder, overrides, data=data, on_metrics=note)
    found = {**(run.results or {}), "seconds": time.process_time() - start}
    found["peak GB"] = round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1)
    if len(logged) > 2:
        steps, seconds = np.subtract(logged[-1], logged[1])
        found["rate"] = steps / seconds
    kept.write_text(json.dumps(found), "utf-8")
    return found


def compare(task: str, seed: int) -> dict[str, Any]:
    folder = Path(_WORKDIR.value, task)
    config, data = f"smt/{task}", None
    if task in TASKS:
        config, data = "smt/sequences", splits(task, seed, _LENGTH.value)
    ours = timed(config, folder / f"default_{seed}", {"seed": seed}, data)
    metric = _METRICS.get(task, "accuracy")
    row = {"task": task, "seed": seed, "seconds": round(ours["seconds"])}
    row |= {metric: ours[f"test/{metric}"], "trivial": ours.get(f"test/trivial_{metric}")}
    row |= {"validation after DMT": ours.get(f"after/dmt/{metric}")}
    row |= {"peak GB": ours["peak GB"]}
    if not _BASELINE.value:
        return row
    alone = {"seed": seed, "method": "bptt"}
    short = alone | {"bptt.steps": _PROBE, "bptt.enough": 0}
    probe = timed(config, folder / "probe", short, data)
    steps = _PROBE + round(probe["rate"] * (ours["seconds"] - probe["seconds"]))
    found = timed(config, folder / f"bptt_{seed}", alone | {"bptt.steps": steps}, data)
    return row | {"BPTT": found[f"test/{metric}"], "BPTT's seconds": round(found["seconds"])}


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)
    for seed in _SEEDS.value:
        for task in _TASKS.value:
            print(json.dumps(compare(task, int(seed))), flush=True)


if __name__ == "__main__":
    app.run(main)

"""Times the quickstart's command here and in another checkout, in turns.

    git worktree add ../before 2be46d8 && make -C ../before install
    python experiments/quickstart_speed.py --baseline=../before

Both run in this environment. Nothing else should run on the machine.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

_BASELINE = flags.DEFINE_string("baseline", None, "A checkout with its kernel.", required=True)
_CONFIG = flags.DEFINE_string("config", "smt/needle", "What to train.")
_ROUNDS = flags.DEFINE_integer("rounds", 2, "Runs of each checkout.")


def measured(checkout: Path) -> dict[str, float]:
    """One run's seconds, the cores that it kept busy, and its accuracy."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "srwm_smt", "train", f"--config={_CONFIG.value}"]
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run(
            [*command, f"--workdir={folder}"],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            check=True,
            capture_output=True,
        )
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
        results = json.loads(Path(folder, "results.json").read_text("utf-8"))
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    kept = {name: results[name] for name in ("train_seconds", "test/accuracy")}
    return kept | {"command_seconds": round(seconds, 1), "cores": round(busy / seconds, 2)}


def main(_: list[str]) -> None:
    checkouts = {"baseline": Path(_BASELINE.value).resolve(), "here": Path(__file__).parents[1]}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in checkouts}
    for _ in range(_ROUNDS.value):
        for name, checkout in checkouts.items():
            runs[name].append(measured(checkout.resolve()))
            print(name, json.dumps(runs[name][-1]), flush=True)
    for measure in ("train_seconds", "command_seconds"):
        baseline, here = (statistics.median(run[measure] for run in x) for x in runs.values())
        print(f"{measure}: {baseline / here:.2f} times as fast")


if __name__ == "__main__":
    app.run(main)

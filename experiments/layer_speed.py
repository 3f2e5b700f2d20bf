"""Times the default cores' two passes here and in another checkout, in turns.

    git worktree add ../before 873223e && make -C ../before install
    python experiments/layer_speed.py --baseline=../before

Each checkout has one process, in this environment. Nothing else should run on the machine.
"""

import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import app, flags

from srwm_smt import bench, nn, ops

_BASELINE = flags.DEFINE_string("baseline", None, "A checkout with its kernel.")
_ROUNDS = flags.DEFINE_integer("rounds", 20, "Turns of each checkout.")
_CASES = ("SRWM", "GatedDeltaNet", "operator, radius=0", "operator, radius=16")


def compiled(case: str) -> tuple[Callable[[], Any], float]:
    """A call of both passes on [16, 256, 128], and the megabytes that it works in."""
    x, params, _ = jax.device_put(bench.random_inputs("srwm", 16, 256, 8, 16))
    x, radius = 4 * x, float(case.partition("=")[2] or 0)

    def function(params: Any, x: jax.Array) -> Any:
        return ops.srwm(x, params, radius=radius)

    if hasattr(nn, case):
        init, function, _ = nn.as_functions(getattr(nn, case), 128)
        params, x = jax.jit(init)(jax.random.key(0)), x.reshape(16, 256, 128)

    def both(params: Any, x: jax.Array) -> Any:
        y, backward = jax.vjp(lambda *arguments: function(*arguments)[0], params, x)
        return y, backward(x)

    call = jax.jit(both).lower(params, x).compile()
    return functools.partial(call, params, x), call.memory_analysis().temp_size_in_bytes / 1e6


def serve() -> None:
    """Answers each case's name with its milliseconds and megabytes."""
    bench.keep_freed_memory()
    cases = {case: compiled(case) for case in _CASES}
    for line in sys.stdin:
        (call, megabytes), ends = cases[line.strip()], []
        for _ in range(4):
            jax.block_until_ready(call())
            ends.append(time.perf_counter())
        print(1e3 * np.median(np.diff(ends)), megabytes, flush=True)


def main(_: list[str]) -> None:
    if not _BASELINE.value:
        return serve()
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = [
        subprocess.Popen([sys.executable, __file__], env=os.environ | {"PYTHONPATH": x}, **pipes)
        for x in (_BASELINE.value, str(Path(__file__).parents[1]))
    ]

    def ask(server: Any, case: str) -> list[float]:
        print(case, file=server.stdin, flush=True)
        return [*map(float, server.stdout.readline().split())]

    rounds = [[[ask(x, case) for x in servers] for case in _CASES] for _ in range(_ROUNDS.value)]
    for case, (before, here) in zip(_CASES, np.median(rounds, 0), strict=True):
        figures = "{:.1f} ms and {:.0f} MB, against {:.1f} and {:.0f}".format(*here, *before)
        print(f"{case}: {figures}: {before[0] / here[0]:.2f} times as fast")
    for server in servers:
        server.communicate()


if __name__ == "__main__":
    app.run(main)

"""The processes of a distributed run. With one process nothing here communicates.

Every host must call `gather` and `together` in the same order, from its main thread.
"""

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from srwm_smt.errors import InputError, summary

_POLL_SECONDS = 1.0
_SHARED_ERRORS = (InputError, OSError)
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")


def join(coordinator: str | None, count: int | None, index: int | None, timeout: int) -> None:
    """Starts `jax.distributed`, which detects what is None on Cloud TPU and under Slurm.

    A host that is silent for `timeout` seconds ends the others.
    """
    host, _, port = (coordinator or "detected:1").rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"--coordinator must be HOST:PORT; got {coordinator!r}.")
    # That service swallows SIGTERM, also while no loop is there to act on it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            count,
            index,
            local_device_ids=_own_gpus(),
            cluster_detection_method=None if None in (coordinator, count, index) else "deactivate",
            coordinator_bind_address=coordinator if host in _LOOPBACK else None,
            heartbeat_timeout_seconds=timeout,
            shutdown_timeout_seconds=timeout,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"This host could not join the others ({summary(error)}). Outside Cloud TPU and "
            "Slurm, give --coordinator, --host_count and --host_index, which counts from 0."
        ) from None
    gather(0)  # Opens the connections now, before one host falls far behind in reading data.


def _own_gpus() -> list[int] | None:
    """Which visible GPUs this Slurm task takes. [] is all of them, and None leaves it to JAX.

    JAX gives task i of a node GPU i alone, which suits only one task a GPU with all GPUs visible.
    """
    env = os.environ
    if "SLURM_STEP_TASKS_PER_NODE" not in env or env.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = len(re.findall("[^,]+", env.get("CUDA_VISIBLE_DEVICES", "")))
    if visible == 1 or str(visible) == env.get("SLURM_GPUS_PER_TASK"):
        return []  # Slurm shows this task only its own.
    # "4(x2)" is four tasks on each of two nodes. "4,2" is uneven, and hosts must be alike.
    if not (even := re.fullmatch(r"(\d+)(\(x\d+\))?", env["SLURM_STEP_TASKS_PER_NODE"])):
        return None
    tasks, task = int(even[1]), int(env["SLURM_LOCALID"])
    if tasks == 1 or 0 < visible < tasks:
        return []
    each = visible // tasks
    return list(range(task * each, (task + 1) * each)) or None


def is_lead() -> bool:
    """Whether this is the one host that writes logs and results."""
    return jax.process_index() == 0


def announce(message: str) -> None:
    """Prints to standard error, on the first host only."""
    if is_lead():
        print(message, file=sys.stderr)


def gather(values: Any) -> np.ndarray:
    """Integers [...] from 0 to 2³² − 1 → every host's, [hosts, ...]."""
    values = np.asarray(values, np.uint32)
    return values[None] if jax.process_count() == 1 else multihost_utils.process_allgather(values)


class Poll:
    """Polls the hosts about once a second, since a gather at every step would stall the devices.

    Every host calls `any` once a step. At each gather they agree on the steps until the next.
    """

    def __init__(self) -> None:
        self._steps, self._left, self._asked = 1, 1, time.monotonic()

    def any(self, flags: Sequence[bool]) -> list[bool]:
        """Each flag's OR over the hosts. Between gathers all are False, so a flag must stay set."""
        if jax.process_count() == 1:
            return list(flags)
        self._left -= 1
        if self._left:
            return [False] * len(flags)
        fitting = self._steps * _POLL_SECONDS / max(time.monotonic() - self._asked, 1e-9)
        *agreed, steps = gather([*flags, max(1, min(int(fitting), 2 * self._steps))]).T
        self._steps = self._left = int(steps.min())
        self._asked = time.monotonic()
        return [bool(x.any()) for x in agreed]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends once all hosts have run the block. A user's error on any is then raised on all."""
    if jax.process_count() == 1:
        yield
        return
    try:
        yield
    except _SHARED_ERRORS as error:
        _gather_text(json.dumps([isinstance(error, OSError), str(error)]))
        raise
    for host, text in enumerate(_gather_text("")):
        if text:
            kind, message = json.loads(text)
            raise _SHARED_ERRORS[kind](f"On host {host}: {message}")


def _gather_text(text: str) -> list[str]:
    codes = list(text.encode())
    if not (longest := gather(len(codes)).max()):
        return []
    rows = gather(codes + [0] * (int(longest) - len(codes)))
    return [bytes(filter(None, row.tolist())).decode() for row in rows]

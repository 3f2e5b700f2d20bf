"""Checkpoints: `state`, `deployed` and `progress` for each step. Only this module knows Orbax."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import re
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from srwm_smt import storage
from srwm_smt.errors import DivergenceError, InputError, summary
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import hosts, mesh
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import TrainState

_KEPT = 2
# What missing or altered bytes raise. Any other error says nothing about the checkpoint.
_DAMAGE = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    FileNotFoundError,
    NotADirectoryError,
)
# TensorStore raises ValueError for everything. These of its codes blame the storage or the network,
# as does any error of the system but a missing file.
_STORAGE_FAULT = re.compile(
    r"\b(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|CANCELLED|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|RESOURCE_EXHAUSTED):|os_error_code='(?!2')|curl_code"
)

Read = TypeVar("Read")


@dataclasses.dataclass
class Progress:
    """Where a run stands, beside its arrays.

    Attributes:
        step: updates made, over all phases.
        phase: the phase that made the last one.
        seconds: time spent in the loop, over all launches.
        deployed_step: the step whose parameters are deployed.
        deployed_badness: their `Phase.badness`; None until this phase has chosen any.
    """

    step: int = 0
    phase: str = ""
    seconds: float = 0.0
    deployed_step: int = 0
    deployed_badness: float | None = None


class Saved(NamedTuple):
    """All that a checkpoint holds."""

    progress: Progress
    state: TrainState
    deployed: Params


class Writer(contextlib.ExitStack):
    """Saves in the background and keeps the two newest. Leaving it waits for the last save."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder
        self.enter_context(_quiet())
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_KEPT), cleanup_tmp_directories=True
        )
        with self._writing():
            self._manager = ocp.CheckpointManager(
                storage.absolute(folder.checkpoints), options=options
            )
        self.callback(self._writing()(self._manager.close))

    def save(self, saved: Saved) -> None:
        """Starts a save, on all hosts. Weights that are not finite are refused."""
        progress, state, deployed = saved
        is_finite = all(np.isfinite(x).all() for x in itertools.chain(*_parts(state.params)))
        if not hosts.gather(is_finite).all():
            raise DivergenceError(
                f"Training diverged at step {progress.step}, in {progress.phase}: a weight is not "
                "finite. No checkpoint was written from this state."
            )
        arrays = {"state": state._asdict(), "deployed": deployed}
        record = dataclasses.asdict(progress)
        checksums = {name: _checksum(tree) for name, tree in arrays.items()}
        record["checksums"] = checksums | {"progress": _text_checksum(record)}
        items = {name: ocp.args.StandardSave(tree) for name, tree in arrays.items()}
        with self._writing():
            every = ocp.args.Composite(progress=ocp.args.JsonSave(record), **items)
            self._manager.save(progress.step, args=every, force=True)

    def wait(self) -> None:
        """Returns once the last save is whole."""
        with self._writing():
            self._manager.wait_until_finished()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            steps = self._folder.saved_steps()
            kept = (
                f" That of step {steps[-1]} is kept, and a new launch resumes from it."
                if steps
                else ""
            )
            raise OSError(
                f"A checkpoint could not be written to {self._folder.checkpoints} "
                f"({_reason(error)}). Is the disk full?{kept}"
            ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Drops the tracebacks that Orbax's threads log of an error that it also raises."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and _is_orbax(record.pathname))

    _ignore_abandoned_tasks()
    logging.getLogger("absl").addFilter(is_news)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_news)


@functools.cache
def _ignore_abandoned_tasks() -> None:
    """When one array fails, Orbax closes its event loop on the tasks of all the others.

    Each then prints a traceback when it ends, as late as at exit, so this stays in force.
    """
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        code = getattr(unraisable.object, "cr_code", None)
        # TensorStore reports a late result to that loop, from a thread with no Python frames.
        is_late = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not (is_late or (code and _is_orbax(code.co_filename))):
            earlier(unraisable)

    sys.unraisablehook = hook
    with_traceback = logging.Formatter().format
    logging.getLogger("asyncio").addFilter(lambda record: not _is_orbax(with_traceback(record)))


def _is_orbax(text: str) -> bool:
    """Whether `text` names a source file of Orbax, or the database that it keeps arrays in."""
    return os.path.join("orbax", "checkpoint") in text or "OCDBT" in text


def _first_cause(error: BaseException) -> BaseException:
    return _first_cause(error.__cause__) if error.__cause__ else error


def _reason(error: Exception) -> str:
    """The system's own words if there are any, which TensorStore puts after several paths."""
    cause: Any = _first_cause(error)
    code = re.search(r"os_error_code='(\d+)'", str(cause))
    return os.strerror(int(code[1])) if code else summary(cause)


def read_progress(folder: RunFolder) -> Progress:
    """That of the newest checkpoint where it can be read."""
    return _newest(folder, lambda path: _progress(path / "progress")[0], warn=False)


def read_deployed(folder: RunFolder) -> tuple[Progress, Params]:
    """From the newest checkpoint where they can be read. It waits for no other host."""

    def read(path: Path) -> tuple[Progress, Params]:
        progress, checksums = _progress(path / "progress")
        return progress, _checked(_arrays(path / "deployed"), checksums, "deployed")

    return _newest(folder, read)


def resume(folder: RunFolder, like: Callable[[Progress], TrainState]) -> Saved | None:
    """The newest whole checkpoint, on all hosts. Newer, damaged ones move to damaged/.

    A fault of the storage or the network raises `OSError`, and moves nothing.
    `like` gives the shapes and shardings of the state at some progress.
    """

    def read(path: Path) -> Saved:
        damage = None
        with hosts.together():  # A fault on one host ends all, even if another finds damage.
            try:
                progress, checksums = _progress(path / "progress")
                state = _arrays(path / "state", like(progress)._asdict())
                deployed = _checked(_arrays(path / "deployed"), checksums, "deployed")
            except InputError as error:
                damage = error
        with hosts.together():
            if damage:
                raise damage
        with hosts.together():
            return Saved(progress, TrainState(**_checked(state, checksums, "state")), deployed)

    saved = _newest(folder, read) if folder.saved_steps() else None
    with hosts.together():
        if saved and hosts.is_lead():
            folder.set_aside_checkpoints(after=saved.progress.step)
    return saved


def _newest(folder: RunFolder, read: Callable[[Path], Read], warn: bool = True) -> Read:
    faults = []
    for step in reversed(folder.saved_steps()):
        path = folder.checkpoints / str(step)
        try:
            found = read(storage.absolute(path))
        except InputError as error:
            faults.append(f"The checkpoint {path} cannot be read ({summary(error)}).")
            continue
        if faults and warn:
            message = f"{' '.join(faults)} Using that of step {step}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return found
    raise InputError(" ".join(faults) or f"{folder.path} has no checkpoint yet.")


def _reading(read: Callable[..., Read]) -> Callable[..., Read]:
    """Makes `read(folder, ...)` raise `InputError` for damage, and `OSError` for any other fault.

    A fault can pass for damage, as when `exists` says no for a file that it cannot reach. So
    damage counts only if all files can be fetched, and a second reading finds it again.
    """

    @functools.wraps(read)
    def told_apart(path: Path, *arguments: Any) -> Read:
        try:
            with _quiet():
                with contextlib.suppress(InputError), _damage_as_input_error():
                    return read(path, *arguments)
                _fetch_all(path)
                with _damage_as_input_error():
                    return read(path, *arguments)
        except InputError:
            raise
        except Exception as error:
            raise OSError(
                f"{path} could not be read ({_reason(error)}). Nothing was discarded: try again. "
                "If the fault lasts, move that step's folder away to use the checkpoint before it."
            ) from error

    return told_apart


@contextlib.contextmanager
def _damage_as_input_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps an array's error in a bare Exception.
        cause = _first_cause(error)
        if isinstance(cause, _DAMAGE) and not _STORAGE_FAULT.search(str(cause)):
            raise InputError(summary(error)) from error
        raise


def _fetch_all(path: Path) -> None:
    """Reads every byte under `path`, for the errors alone. A missing file is none."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if path.is_dir():
            for child in set(path.iterdir()) - {path}:  # A bucket may list a folder in itself.
                _fetch_all(child)
            return
        with path.open("rb") as file:
            while file.read(1 << 24):
                pass


@_reading
def _progress(path: Path) -> tuple[Progress, dict[str, int]]:
    record = json.loads((path / "metadata").read_bytes())
    checksums = record.pop("checksums")
    if checksums["progress"] != _text_checksum(record) or str(record["step"]) != path.parent.name:
        raise ValueError("its progress was altered")
    return Progress(**record), {name: checksums[name] for name in ("state", "deployed")}


@_reading
def _arrays(path: Path, like: Any = None) -> Any:
    """By default in their saved shapes, whole on every device."""
    # A handler, since a checkpointer would wait for the other hosts.
    with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        if like is None:
            like = mesh.laid_out(handler.metadata(epath.Path(path)).tree, split=False)
        return handler.restore(epath.Path(path), args=ocp.args.StandardRestore(like))


def _checked(tree: Any, checksums: dict[str, int], name: str) -> Any:
    if _checksum(tree) != checksums[name]:  # Orbax itself passes altered numbers on.
        raise InputError(f"the checksum of {name}/ does not match")
    return tree


def _text_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _parts(tree: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The arrays that every device holds whole, and this host's shards of the others."""
    leaves = jax.tree.leaves(tree)
    whole = [x.addressable_data(0) for x in leaves if x.is_fully_replicated]
    shards = [s.data for x in leaves if not x.is_fully_replicated for s in x.addressable_shards]
    return jax.device_get((whole, shards))


def _checksum(tree: Any) -> int:
    """The sum of all numbers' bits, which does not depend on how devices share them."""

    def total(arrays: list[np.ndarray]) -> int:
        return sum(int(x.view(f"u{x.itemsize}").sum(dtype=np.uint64)) for x in arrays) % 2**32

    whole, shards = _parts(tree)
    of_shards = hosts.gather(total(shards)).tolist() if shards else []
    return (total(whole) + sum(of_shards)) % 2**32

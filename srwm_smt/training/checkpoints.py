"""Checkpoints: `state`, `deployed` and `progress` for each step. Only this module calls Orbax."""

import contextlib
import dataclasses
import functools
import itertools
import json
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from srwm_smt import storage
from srwm_smt.errors import DivergenceError, InputError, summary
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import hosts, mesh, orbax_noise
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import TrainState

_KEPT = 2
_MISSING = (FileNotFoundError, NotADirectoryError)
# What missing or altered bytes raise. Any other error says nothing about the checkpoint.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, *_MISSING)

Read = TypeVar("Read")


@dataclasses.dataclass
class Progress:
    """A run's position, saved beside its arrays.

    Attributes:
        step: updates made, over all phases.
        phase: the phase that made the last one.
        seconds: time spent in the loop, over all launches.
        deployed_step: the step whose parameters are deployed.
        deployed_badness: their `Phase.criterion`; None until any are chosen.
            Checkpoints and exported files store it under this name.
        ended_early: the updates made by each phase that was done before its last step.
        validations: each phase's latest validation metrics.
    """

    step: int = 0
    phase: str = ""
    seconds: float = 0.0
    deployed_step: int = 0
    deployed_badness: float | None = None
    ended_early: dict[str, int] = dataclasses.field(default_factory=dict)
    validations: dict[str, dict[str, float]] = dataclasses.field(default_factory=dict)

    def ends(self, budgets: Mapping[str, int]) -> dict[str, int]:
        """The step with which each phase ends at the latest, given the steps that each may take."""
        lengths = (self.ended_early.get(name, steps) for name, steps in budgets.items())
        return dict(zip(budgets, itertools.accumulate(lengths), strict=True))


class Checkpoint(NamedTuple):
    """All that a checkpoint holds."""

    progress: Progress
    state: TrainState
    deployed: Params


class Writer(contextlib.ExitStack):
    """Saves in the background and keeps the two newest. Leaving it waits for the last save."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder
        self.enter_context(orbax_noise.silenced())
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_KEPT), cleanup_tmp_directories=True
        )
        with self._writing():
            self._manager = ocp.CheckpointManager(
                storage.absolute(folder.checkpoints), options=options
            )
        self.callback(self._writing()(self._manager.close))

    def save(self, saved: Checkpoint) -> None:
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
        """Returns once the last save is complete."""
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
                f"A checkpoint could not be written to {self._folder.checkpoints}. Is the disk "
                f"full?{kept} The cause: {_first_cause(error)}"
            ) from error


def read_progress(folder: RunFolder) -> Progress:
    """The progress of the newest readable checkpoint."""
    return _newest(folder, lambda path: _progress(path / "progress")[0], warn=False)


def read_deployed(folder: RunFolder) -> tuple[Progress, Params]:
    """The newest readable progress and deployed parameters. It waits for no other host."""

    def read(path: Path) -> tuple[Progress, Params]:
        progress, checksums = _progress(path / "progress")
        return progress, _checked(_arrays(path / "deployed"), checksums, "deployed")

    return _newest(folder, read)


def resume(folder: RunFolder, like: Callable[[Progress], TrainState]) -> Checkpoint | None:
    """The newest intact checkpoint, on all hosts. Newer, damaged ones move to damaged/.

    A fault of the storage or the network raises `OSError`, and moves nothing.
    `like` gives the shapes and shardings of the state at some progress.
    """

    def read(path: Path) -> Checkpoint:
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
            return Checkpoint(progress, TrainState(**_checked(state, checksums, "state")), deployed)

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


def _telling_damage_from_faults(read: Callable[..., Read]) -> Callable[..., Read]:
    """Makes `read(folder, ...)` raise `InputError` for damage, and `OSError` for any other fault.

    TensorStore raises the same error for both. So after a failure this reads a local copy, on
    which the storage and the network have no say.
    """

    @functools.wraps(read)
    def told(path: Path, *arguments: Any) -> Read:
        with contextlib.suppress(Exception), orbax_noise.silenced():
            return read(path, *arguments)
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, path.parent.name, path.name)
            try:
                with contextlib.suppress(*_MISSING):  # Then the copy lacks it too.
                    storage.copy(path, copy)
            except Exception as error:
                raise _fault(path, error) from error
            try:
                return read(copy, *arguments)
            except Exception as error:
                if not isinstance(cause := _first_cause(error), _DAMAGE):
                    raise _fault(path, error) from error
                raise InputError(str(cause).replace(str(copy), str(path))) from error

    return told


def _fault(path: Path, error: Exception) -> OSError:
    return OSError(
        f"{path} could not be read ({summary(_first_cause(error))}). Nothing was discarded: try "
        "again. If the fault lasts, move that step's folder away to use the checkpoint before it."
    )


def _first_cause(error: Any) -> Exception:
    """Orbax wraps an array's error in a bare Exception."""
    return _first_cause(error.__cause__) if error.__cause__ else error


@_telling_damage_from_faults
def _progress(path: Path) -> tuple[Progress, dict[str, int]]:
    record = json.loads((path / "metadata").read_bytes())
    checksums = record.pop("checksums")
    if checksums["progress"] != _text_checksum(record) or str(record["step"]) != path.parent.name:
        raise ValueError("its progress was altered")
    return Progress(**record), {name: checksums[name] for name in ("state", "deployed")}


@_telling_damage_from_faults
def _arrays(path: Path, like: Any = None) -> Any:
    """By default in their saved shapes, replicated on every device."""
    # A handler, since a checkpointer would wait for the other hosts.
    with contextlib.closing(ocp.StandardCheckpointHandler()) as handler:
        if like is None:
            like = mesh.laid_out(handler.metadata(epath.Path(path)).tree, split=False)
        return handler.restore(epath.Path(path), args=ocp.args.StandardRestore(like))


def _checked(tree: Any, checksums: dict[str, int], name: str) -> Any:
    if _checksum(tree) != checksums[name]:  # Orbax does not detect altered values.
        raise InputError(f"the checksum of {name}/ does not match")
    return tree


def _text_checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(record, sort_keys=True).encode())


def _parts(tree: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The replicated arrays, and this host's shards of the others."""
    leaves = jax.tree.leaves(tree)
    whole = [x.addressable_data(0) for x in leaves if x.is_fully_replicated]
    shards = [s.data for x in leaves if not x.is_fully_replicated for s in x.addressable_shards]
    return jax.device_get((whole, shards))


def _checksum(tree: Any) -> int:
    """The sum of all numbers' bits, which does not depend on how the arrays are sharded."""

    def total(arrays: list[np.ndarray]) -> int:
        return sum(int(x.view(f"u{x.itemsize}").sum(dtype=np.uint64)) for x in arrays) % 2**32

    whole, shards = _parts(tree)
    of_shards = hosts.gather(total(shards)).tolist() if shards else []
    return (total(whole) + sum(of_shards)) % 2**32

"""Checkpoints. The only module that knows Orbax."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp

from srwm_smt.errors import InputError
from srwm_smt.training import mesh
from srwm_smt.training.parameters import Params
from srwm_smt.training.step import TrainState

_KEPT = 2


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


class Checkpoints:
    """The newest checkpoints of a run: `state`, `deployed` and `progress` for each step."""

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_KEPT) if writable else None,
            cleanup_tmp_directories=writable,
            create=writable,
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        self._manager.close()  # Waits for a save that is under way.

    def save(self, progress: Progress, state: TrainState, deployed: Params) -> None:
        """Starts a save, which goes on in the background."""
        items = ocp.args.Composite(
            progress=ocp.args.JsonSave(dataclasses.asdict(progress)),
            state=ocp.args.StandardSave(state._asdict()),
            deployed=ocp.args.StandardSave(deployed),
        )
        self._manager.save(progress.step, args=items, force=True)

    def progress(self) -> Progress:
        """The newest checkpoint's progress, or a new run's if there is no checkpoint."""
        if self._manager.latest_step() is None:
            return Progress()
        return Progress(**self._restore("progress", ocp.args.JsonRestore()))

    def state(self, like: TrainState) -> TrainState:
        """The newest training state, on this process's devices."""
        target = ocp.args.StandardRestore(_abstract(like._asdict()))
        return TrainState(**self._restore("state", target))

    def deployed(self) -> Params:
        """The newest deployed parameters, on this process's devices."""
        path = self._manager.directory / str(self._manager.latest_step()) / "deployed"
        try:
            saved = ocp.StandardCheckpointHandler().metadata(path).tree
        except (OSError, ValueError) as error:
            raise self._unreadable(error) from error
        return self._restore("deployed", ocp.args.StandardRestore(_abstract(saved)))

    def _restore(self, item: str, target: Any) -> Any:
        step = self._manager.latest_step()
        try:
            return self._manager.restore(step, args=ocp.args.Composite(**{item: target}))[item]
        except Exception as error:  # Orbax reports a damaged array as a bare Exception.
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> InputError:
        newest = self._folder / str(self._manager.latest_step())
        cause = str(error).splitlines()[0][:300]
        return InputError(
            f"The checkpoint {newest} cannot be read ({cause}). "
            "Move it away to use the one before it."
        )


def _abstract(tree: Any) -> Any:
    sharding = mesh.replicated()
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

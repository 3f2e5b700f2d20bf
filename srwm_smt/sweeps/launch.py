"""Trains a sweep's trials, and writes its table and report."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from ml_collections import ConfigDict

from srwm_smt import config as configs
from srwm_smt import storage
from srwm_smt.data import folders as data_folders
from srwm_smt.errors import DivergenceError, InputError, unknown_name
from srwm_smt.reports.sweep import render
from srwm_smt.run_folder import Record, RunFolder
from srwm_smt.runs import resuming
from srwm_smt.runs.launch import train
from srwm_smt.runs.preparing import prepare
from srwm_smt.storage import PathLike, write_whole
from srwm_smt.sweeps import grid, summary
from srwm_smt.sweeps.summary import Row

_DIVERGED = "diverged.json"
_COLUMNS = {
    "status",
    "folder",
    "error",
    "seeds",
    "finished",
    "diverged",
    "picked",
    "step",
    "parameters",
}


class Sweep(NamedTuple):
    """A row for each trial, as in results.csv; one for each setting; and the report's path."""

    cells: list[Row]
    settings: list[Row]
    report: Path


def sweep(
    config: PathLike | ConfigDict,
    workdir: PathLike,
    *,
    over: grid.Axes | None = None,
    tune: grid.Axes | None = None,
    seeds: Sequence[int] = (),
    select: str = "",
    success: float = 0.0,
    shard: tuple[int, int] = (0, 1),
    data_dir: PathLike | None = None,
) -> Sweep:
    """Trains a config over a grid of values and seeds, and summarises the results.

    Each combination is a trial, with its own run folder. Those that have ended are skipped,
    and the others start or resume.

    Args:
        config: as for `train`.
        workdir: gets results.csv, report.html and a run folder for each trial in cells/.
        over: the axes to compare: a list of values for each field. An axis of any other name
            is a dict from a label to overrides that change together.
        tune: axes of the same form, whose best values are picked for each combination on `over`.
        seeds: by default the config's own.
        select: the validation metric to pick by: the lowest for a loss or drift, else the highest.
            By default `valid/loss`, or for agents `valid/score`.
        success: a seed succeeds if it finishes with at least this `test/accuracy`, or for agents
            this `test/score` / 100.
        shard: (i, n) trains every n-th trial from the i-th, for one of n machines.
        data_dir: as for `train`.

    Returns:
        A `Sweep`: `cells` has the rows of results.csv, `settings` has each combination's mean
        and standard deviation over seeds, and `report` is the path of report.html.

    Raises:
        InputError: If any trial's config is invalid. All are checked before the first trains.
    """
    base = config if isinstance(config, ConfigDict) else configs.load_config(config)
    over, tune, (index, count) = over or {}, tune or {}, shard
    root = RunFolder.at(workdir).path
    select = select or ("valid/score" if base.get("experiment") == "rl" else "valid/loss")
    if not select.startswith("valid/"):
        raise InputError(
            f"select must be a validation metric, starting with valid/; got {select!r}."
        )
    if not 0 <= index < count:
        raise InputError(f"shard must be INDEX/COUNT with 0 <= INDEX < COUNT; got {index}/{count}.")
    configs.check_range("success", success, 0, 1)
    if jax.process_count() > 1:
        raise InputError("A sweep cannot run under jax.distributed. Give each host a shard.")
    _check_is_sweep_folder(root)
    cells = grid.cells(base, over, tune, list(seeds) or [base.seed])
    if taken := sorted({*over, *tune} & _COLUMNS):
        raise InputError(f"{taken[0]!r} is a column of the results. Rename that axis.")
    folders = [RunFolder(root / "cells" / cell.folder) for cell in cells]
    # All are checked first, so that a mistake in the last does not wait for the others.
    jobs = [
        (folder, prepare(cell.config(base), folder, data_folders.data_dir(data_dir)).record)
        for cell, folder in zip(cells, folders, strict=True)
    ]

    def summarise() -> Sweep:
        with _one_at_a_time(root):
            rows = [cell.labels | _outcome(*job) for cell, job in zip(cells, jobs, strict=True)]
            names = list(dict.fromkeys(name for row in rows for name in row))
            storage.write_csv(root / "results.csv", [names, *(map(x.get, names) for x in rows)])
            _check_metric(select, rows)
            settings = summary.settings(rows, list(over), list(tune), select, success)
            page = render(
                storage.absolute(root).name, rows, settings, [*over, *tune], select, success
            )
            write_whole(root / "report.html", page)
        return Sweep(rows, settings, root / "report.html")

    (root / "cells").mkdir(parents=True, exist_ok=True)
    for i in range(index, len(jobs), count):
        if _outcome(*jobs[i])["status"] not in ("finished", "diverged"):
            print(f"Trial {i + 1} of {len(jobs)}: {cells[i].folder}", file=sys.stderr)
            _train(folders[i], cells[i].config(base), data_dir)
            summarise()
    return summarise()


def _one_at_a_time(root: Path) -> contextlib.AbstractContextManager:
    """Keeps a shard from overwriting a newer summary, on a disk."""
    return contextlib.nullcontext() if storage.is_remote(root) else storage.lock(root / ".lock")


def _check_is_sweep_folder(root: Path) -> None:
    ours = (root / "cells").is_dir()
    if root.is_file() or (
        not ours and any((root / x).exists() for x in ("results.csv", "report.html", "config.json"))
    ):
        raise InputError(f"{root} holds something other than a sweep. Choose another folder.")


def _train(folder: RunFolder, config: ConfigDict, data_dir: PathLike | None) -> None:
    (folder.path / _DIVERGED).unlink(missing_ok=True)
    try:
        train(config, folder.path, data_dir=data_dir)
    except DivergenceError as error:
        print(error, file=sys.stderr)
        folder.write(_DIVERGED, {"error": str(error)})
    jax.clear_caches()  # No other trial can use what this one compiled.


def _outcome(folder: RunFolder, asked: Record) -> Row:
    row = {"status": "waiting", "folder": f"cells/{folder.path.name}"}
    failure, results = folder.read(_DIVERGED), folder.read("results.json")
    if (failure or results) and not resuming.is_unchanged(folder.read_record(), asked):
        return row
    if failure:
        return row | {"status": "diverged"} | failure
    if results:
        return row | {"status": "finished" if results.pop("finished") else "unfinished"} | results
    return row


def _check_metric(select: str, rows: Sequence[Row]) -> None:
    known = {name for row in rows for name in row if name.startswith("valid/")}
    if known and select not in known:
        raise unknown_name("validation metric", select, known)

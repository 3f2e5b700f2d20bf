"""The flags, sweeps, tables and plots that all studies use."""

import contextlib
import dataclasses
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import matplotlib
from absl import app, flags, logging
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

import srwm_smt

Row = dict[str, Any]
Sweep = Any  # What `srwm_smt.sweep` returns.

_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_PUBLISHED = {"core.radius": 0.0, "core.unit_heads": 0}
_SIZE = flags.DEFINE_enum("size", "cpu", ("smoke", "cpu", "paper"), "Of the models and the grids.")
_WORKDIR = flags.DEFINE_string("workdir", None, "The folder for the sweeps, tables and plots.")
_SEEDS = flags.DEFINE_list("seeds", "0", "Each setting is trained once per seed.")
_SHARD = flags.DEFINE_integer("shard", 0, "This machine's index, from 0.")
_SHARDS = flags.DEFINE_integer("shards", 1, "How many machines share the folder.")


@dataclasses.dataclass(frozen=True)
class Study:
    """One launch of a study."""

    size: str
    folder: Path
    seeds: Sequence[int] = (0,)
    shard: tuple[int, int] = (0, 1)

    def choose(self, *, smoke: Any, cpu: Any, paper: Any) -> Any:
        """The value for this launch's size."""
        return {"smoke": smoke, "cpu": cpu, "paper": paper}[self.size]

    def sweep(self, name: str, config: str, overrides: Mapping[str, Any], **axes: Any) -> Sweep:
        """Sweeps this size's variant of `config`. Each trial's "folder" is a full path.

        An SRWM is the published layer, unless `overrides` or an axis says otherwise.
        """
        found = srwm_smt.sweep(
            srwm_smt.load_config(f"{config}:{self.size}", {**_PUBLISHED, **overrides}),
            self.folder / name,
            **{"seeds": self.seeds, "shard": self.shard} | axes,
        )
        if any(trial["status"] in ("waiting", "unfinished") for trial in found.cells):
            raise SystemExit(f"Other shards are still on {name}. Launch again when they are done.")
        for trial in found.cells:
            trial["folder"] = self.folder / name / trial["folder"]
        return found

    def table(self, name: str, rows: Sequence[Row]) -> None:
        """Prints `rows` as Markdown, and writes that to NAME.md."""
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [columns, ["---"] * len(columns)]
        lines += [[_text(row.get(column)) for column in columns] for row in rows]
        text = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / f"{name}.md").write_text(text, "utf-8")
        print(f"{name}\n\n{text}", flush=True)

    @contextlib.contextmanager
    def plot(self, name: str, titles: Iterable[str]) -> Iterator[dict[str, Axes]]:
        """Yields a panel for each title, and then saves the plot as NAME.png."""
        titles = list(titles)
        shape = (2, 2) if len(titles) == 4 else (1, len(titles))
        figure = Figure(figsize=(4.2 * shape[1], 3.2 * shape[0]), layout="constrained")
        panels = dict(zip(titles, figure.subplots(*shape, squeeze=False).flat, strict=True))
        yield panels
        for title, panel in panels.items():
            panel.set_title(title)
            if panel.get_xscale() == "log":  # Keeps a short range's labels apart.
                panel.tick_params("x", which="both", labelrotation=40)
            if panel.get_legend_handles_labels()[0]:
                panel.legend(frameon=False, fontsize="small")
        self.folder.mkdir(parents=True, exist_ok=True)
        figure.savefig(self.folder / f"{name}.png", dpi=150)


def picked(found: Sweep, **place: Any) -> list[Row]:
    """The best setting at each grid point that matches `place`."""
    return [row for row in found.settings if row["picked"] and place.items() <= row.items()]


def finished(found: Sweep, **place: Any) -> list[Row]:
    """The finished trials that match `place`."""
    place["status"] = "finished"
    return [trial for trial in found.cells if place.items() <= trial.items()]


def over_seeds(trials: Sequence[Row], name: str) -> str:
    """The `mean_and_spread` of one metric."""
    return mean_and_spread([trial[name] for trial in trials])


def mean_and_spread(values: Sequence[float], digits: int = 3) -> str:
    """The mean, with the standard deviation if there are several values."""
    if not values:
        return "diverged"
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def _text(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else "" if value is None else str(value)


def launch(run: Callable[[Study], None]) -> None:
    """Runs a study as the command line asks."""

    def main(_: list[str]) -> None:
        srwm_smt.bench.keep_freed_memory()
        matplotlib.rcParams["axes.prop_cycle"] = cycler(color=_COLOURS)
        logging.set_verbosity(logging.WARNING)
        if not jax.config.jax_compilation_cache_dir:  # Many trials compile the same programs.
            cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
            jax.config.update("jax_compilation_cache_dir", f"{cache}/srwm_smt/compiled")
        folder, shard = Path(_WORKDIR.value).expanduser(), (_SHARD.value, _SHARDS.value)
        try:
            run(Study(_SIZE.value, folder, [int(seed) for seed in _SEEDS.value], shard))
        except srwm_smt.InputError as error:
            raise app.UsageError(str(error), exitcode=2) from None

    flags.mark_flag_as_required(_WORKDIR)
    flags.register_validator(_SEEDS, lambda x: x and all(map(str.isdecimal, x)), "Whole numbers.")
    app.run(main)

"""One self-contained page about one run, or comparing several."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from srwm_smt.config import flatten
from srwm_smt.errors import InputError, summary
from srwm_smt.fields import FREE, Common, marked
from srwm_smt.reports import charts, fewshot, plots, rl
from srwm_smt.run_folder import NO_BETTER, RunFolder
from srwm_smt.storage import PathLike, absolute, as_path, check_replaceable, write_whole

_START = rb"\s*<!doctype html>.{0,300}default-src 'none'; img-src data:"
_HEADLINE = (
    "test/loss",
    "test/trivial_loss",
    "test/accuracy",
    "test/trivial_accuracy",
    "test/accuracy_ci95",
    "test/nearest_mean_accuracy",
    "test/nearest_neighbor_accuracy",
    "test/bits_per_byte",
    "test/mse",
    "test/mae",
    "test/coverage_90",
    "baseline/last_value/mse",
    "baseline/seasonal/mse",
    "baseline/linear/mse",
    "test/squared_error",
    "test/trivial_squared_error",
    "test/last_value_squared_error",
    "test/score",
    "train/score",
    "valid/loss",
    "valid/accuracy",
    "valid/score",
)


def report(workdirs: PathLike | Sequence[PathLike], output: PathLike | None = None) -> Path:
    """Writes an HTML report on one run, or a comparison of several, from their logs.

    Args:
        workdirs: a run folder, or several.
        output: the file to write, or a folder for report.html. By default that is the run's own
            folder, or for a comparison the current one.

    Returns:
        The path of the report.
    """
    paths = [workdirs] if isinstance(workdirs, str | os.PathLike) else workdirs
    folders = [RunFolder.at(path) for path in paths]
    if not folders:
        raise InputError("A report needs at least one run folder.")
    path = as_path(output or (folders[0].report if len(folders) == 1 else "report.html"))
    if path.is_dir():
        path /= "report.html"
    check_replaceable(path, "a report", _START)
    try:
        page = _render(folders)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, jinja2.UndefinedError) as error:
        raise InputError(
            f"A JSON file in {', '.join(str(x.path) for x in folders)} is not as training wrote "
            f"it ({type(error).__name__}: {summary(error)})."
        ) from error
    write_whole(path, page)
    return path


def _render(folders: Sequence[RunFolder]) -> str:
    settings = [flatten(folder.read_record().config) for folder in folders]
    results = [folder.read("results.json") or {} for folder in folders]
    logs = [folder.read_metrics() for folder in folders]
    analyses = [folder.read("analysis.json") or {} for folder in folders]
    samples = [folder.read("samples.json") or [] for folder in folders]
    diagnoses = [folder.read("diagnosis.json") or [] for folder in folders]
    names = [absolute(folder.path).name for folder in folders]
    runs = [
        {
            "name": name if names.count(name) == 1 else str(folder.path),
            "colour": plots.colour(i),
            "finished": results[i].get("finished", False),
            "samples": samples[i],
            "diagnosis": diagnoses[i],
            "is_trivial": any(line.startswith(NO_BETTER) for line in diagnoses[i][:1]),
            "continuations": list(charts.continuations(i, samples[i])),
            "episode": analyses[i].get("episode", {}).get("steps", []),
            "animations": analyses[i].get("animations", {}),
            "gates": list(fewshot.gates(i, analyses[i])),
        }
        for i, (folder, name) in enumerate(zip(folders, names, strict=True))
    ]
    metrics, fields = _rows(results), _rows(settings)
    return template("page.html").render(
        title=", ".join(str(run["name"]) for run in runs),
        runs=runs,
        headline={name: metrics.pop(name) for name in _HEADLINE if name in metrics},
        phases=_after_phases(results, metrics),
        metrics=metrics,
        groups=_over_seeds(runs, settings, results),
        validation=list(charts.validation(logs)),
        returns=rl.returns(results),
        games=list(rl.curves(logs)),
        segments=fewshot.segments(metrics),
        curves=list(fewshot.curves(analyses)),
        occurrences=list(fewshot.occurrences(logs)),
        drift=list(charts.drift(logs, [result.get("deployed_step") for result in results])),
        training=list(charts.training(logs)),
        differences={name: row for name, row in fields.items() if len(set(row)) > 1},
        settings=fields,
    )


def _after_phases(
    results: Sequence[dict[str, Any]], metrics: dict[str, list[str]]
) -> dict[str, list[str]]:
    """The rows of `metrics` that were taken at the end of a phase, in the order of training."""
    names = dict.fromkeys(name for found in results for name in found if name.startswith("after/"))
    return {name: metrics[name] for name in names}


def _over_seeds(
    runs: Sequence[dict[str, Any]], settings: Sequence[dict], results: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """The headline metrics of each set of finished runs that differ in their seed alone."""
    groups: dict[str, dict[Any, int]] = {}
    unimportant = ("seed", *marked({"": Common(experiment="")}, FREE))
    for i, fields in enumerate(settings):
        if runs[i]["finished"]:
            rest = {name: x for name, x in fields.items() if x and name not in unimportant}
            groups.setdefault(str(sorted(rest.items())), {})[fields["seed"]] = i

    def spread(members: Collection[int], name: str) -> str:
        values = np.array([results[i][name] for i in members], float)
        return f"{values.mean():.4g} ± {values.std(ddof=1):.2g}"

    return [
        {
            "runs": [runs[i] for i in members],
            "metrics": {
                name: spread(members, name)
                for name in _HEADLINE
                if all(name in results[i] for i in members) and not name.endswith("_ci95")
            },
        }
        for members in (group.values() for group in groups.values() if len(group) > 1)
    ]


def template(name: str) -> jinja2.Template:
    """One of this folder's pages, which escapes every value."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    return environment.get_template(name)


def _rows(records: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """A table with a row for each key and a column for each record."""
    names = sorted({name for record in records for name in record})
    return {name: [cell_text(record.get(name)) for record in records] for name in names}


def cell_text(value: Any) -> str:
    """A value as a table shows it."""
    if value is None:
        return "–"
    return f"{value:.5g}" if isinstance(value, float) else str(value)

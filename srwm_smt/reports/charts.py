"""Chooses what to plot from the lines of each run's metrics.jsonl."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from srwm_smt.reports.plots import Line, plot

Log = list[dict[str, Any]]

_AXIS_LABELS = {
    "loss": "loss",
    "accuracy": "accuracy",
    "decoder_loss": "cross-entropy (nats)",
    "readout_loss": "cross-entropy (nats)",
    "recall_loss": "mean squared error",
    "dynamics_loss": "mean squared error",
    "max_fast_weight_norm": "largest Frobenius norm",
    "entropy": "entropy (nats)",
    "divergence_from_actor": "KL(actor ‖ learner) (nats)",
}
_DRIFT_LABEL = "drift (1 − R²)"
_DRIFT_CURVE = "valid/drift_by_step"


class Chart(NamedTuple):
    title: str
    image: str


def metric_lines(logs: Sequence[Log], looks: Mapping[str, tuple[Any, ...]]) -> list[Line]:
    """Each run's curve of each metric that it has. `looks` gives a metric's style and kind."""
    return [
        Line(run, [row["step"] for row in rows], [row[name] for row in rows], *look)
        for run, log in enumerate(logs)
        for name, look in looks.items()
        if (rows := [row for row in log if name in row])
    ]


def chart(title: str, lines: list[Line], y_label: str, x_label: str = "step") -> Iterator[Chart]:
    """A chart of `lines`, unless there are none."""
    if lines:
        yield Chart(title, plot(lines, x_label, y_label))


def validation(logs: Sequence[Log]) -> Iterator[Chart]:
    """The deployed model beside its teacher, or beside lookups on the same features."""
    for name, label in (("loss", "loss (nats)"), ("accuracy", "accuracy"), ("score", "score")):
        looks = {
            f"valid/{name}": ("-", "deployed model"),
            f"valid/teacher_{name}": ("--", "teacher"),
            f"valid/trivial_{name}": (":", "trivial baseline"),
            f"valid/nearest_mean_{name}": (":", "nearest class mean"),
            f"valid/nearest_neighbor_{name}": ("-.", "nearest neighbour"),
        }
        yield from chart(f"Validation {name}", metric_lines(logs, looks), label)


def drift(logs: Sequence[Log], deployed_steps: Sequence[int | None]) -> Iterator[Chart]:
    """How far the RNN's memories are from the teacher's."""
    along = []
    for run, (log, deployed) in enumerate(zip(logs, deployed_steps, strict=True)):
        rows = [row for row in log if _DRIFT_CURVE in row]
        before = [row for row in rows if row["phase"] == "smt"]
        after = [row for row in rows if row["phase"] == "dmt"]
        after = [row for row in after if row["step"] == deployed] or after
        for found, style, kind in ((before, ":", "before DMT"), (after, "-", "after DMT")):
            if found:
                curve = found[-1][_DRIFT_CURVE]
                along.append(Line(run, range(1, len(curve) + 1), curve, style, kind))
    yield from chart("Along a rollout", along, _DRIFT_LABEL, "inputs read")
    yield from chart("During training", metric_lines(logs, {"valid/drift": ()}), _DRIFT_LABEL)


def continuations(run: int, samples: Sequence[dict[str, Any]]) -> Iterator[Chart]:
    """Each feature of a test sequence of vectors, beside a sample or a forecast of its end."""
    for feature, sample in enumerate(x for x in samples if "truth" in x):
        truth, drawn = sample["truth"], sample["continuation"]
        lines = [Line(run, range(len(truth)), truth, ":", "test sequence")]
        steps, bounds = range(len(truth) - len(drawn), len(truth)), sample.get("interval", [])
        if drawn:
            lines.append(Line(run, steps, drawn, "-", "forecast" if bounds else "sample"))
        lines += [Line(run, steps, bound, "--", "90% interval") for bound in bounds]
        yield from chart(sample.get("title", f"Feature {feature}"), lines, "value")


def training(logs: Sequence[Log]) -> Iterator[Chart]:
    """Every metric of every phase, but for the returns, which have a section of their own."""
    names = dict.fromkeys(
        name for log in logs for row in log for name in row if name.startswith(f"{row['phase']}/")
    )
    for name in (name for name in names if not name.endswith("/return")):
        lines = metric_lines(logs, {name: ()})
        metric = name.partition("/")[2]
        yield from chart(name, lines, _AXIS_LABELS.get(metric, metric.replace("_", " ")))

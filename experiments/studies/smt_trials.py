"""The SMT studies' configs and small sizes, and readers of a finished trial's files."""

import json
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict
from study import Row, Study

_SMALL = {"model.width": 32, "model.heads": 2, "model.head_size": 16}
_SMALL |= {"dmt.steps": 150, "dmt.eval_every": 0, "eval.batch_size": 16}
_NATURAL = {
    "tinystories": {"task.length": 256, "smt.steps": 1500, "smt.splits": 2, "smt.future": 8}
    | {"smt.eval_every": 300, "eval.valid_sequences": 32, "eval.test_sequences": 256},
    "mnist": {"smt.steps": 1000, "smt.eval_every": 250}
    | {"eval.valid_sequences": 16, "eval.test_sequences": 64},
}
SMOKE = {f"{phase}.steps": 4 for phase in ("smt", "dmt", "bptt")}
SMOKE |= {f"{phase}.eval_every": 2 for phase in ("smt", "dmt", "bptt")}
SMOKE |= {f"model.{part}_layers": 1 for part in ("encoder", "decoder", "updater")}
SMOKE |= {"eval.batch_size": 4, "eval.valid_sequences": 4, "eval.test_sequences": 4}


def config_of(task: str) -> str:
    """The config that the studies of `task` start from: one in configs/, or else smt/TASK."""
    own = Path(__file__).with_name("configs") / f"{task}.py"
    return str(own) if own.exists() else f"smt/{task}"


def fields(sections: str, **values: object) -> Row:
    """Overrides of the same fields in each of the `sections`, which have spaces between."""
    return {f"{x}.{name}": value for x in sections.split() for name, value in values.items()}


def natural_sets(study: Study) -> list[str]:
    """The stored data sets that this size compares on."""
    return list(_NATURAL)[: 1 if study.size == "smoke" else None]


def natural(study: Study, data: str) -> dict[str, Any]:
    """Overrides of `config_of(data)`, under which a `cpu` trial trains in a minute or two."""
    paper = {"smt.eval_every": 10_000, "dmt.eval_every": 500}
    return study.choose(smoke=SMOKE, cpu=_SMALL | _NATURAL[data], paper=paper)


def stored_config(trial: Row) -> ConfigDict:
    """The config that a trial was trained with."""
    return ConfigDict(json.loads((trial["folder"] / "config.json").read_text("utf-8"))["config"])


def logged(trial: Row, metric: str = "valid/loss") -> list[Row]:
    """The lines of a trial's metrics.jsonl that have `metric`."""
    lines = (trial["folder"] / "metrics.jsonl").read_text("utf-8").splitlines()
    return [line for line in map(json.loads, lines) if metric in line]

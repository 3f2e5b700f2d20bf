"""Writes docs/api.md from the public docstrings, and docs/fields.md from the fields' declarations.

python tools/reference.py
"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from srwm_smt import fields
from srwm_smt.runs import methods
from srwm_smt.smt import settings
from srwm_smt.tasks import BUNDLED, Fields

DOCS = Path(__file__).parent.parent / "docs"
MODULES = ("srwm_smt", *(f"srwm_smt.{x}" for x in ("smt", "smt.recipes", "nn", "ops", "bench")))
METHODS = {"smt": "SMT", "fewshot": "Few-shot learning", "rl": "Reinforcement learning"}
_MADE = "`python tools/reference.py` writes this page from the source."


def members(module_name: str) -> Iterator[tuple[str, Any]]:
    """A module's public functions and classes, each class followed by its own methods."""
    module = importlib.import_module(module_name)
    own = [k for k, x in vars(module).items() if getattr(x, "__module__", "") == module_name]
    for name in getattr(module, "__all__", own):
        if name.startswith("_") or inspect.ismodule(value := getattr(module, name)):
            continue
        yield name, value
        for key, x in vars(value).items() if inspect.isclass(value) else ():
            is_shown = key == "__call__" or not key.startswith("_")
            if is_shown and (inspect.isfunction(x) or isinstance(x, property)) and x.__doc__:
                yield f"{name}.{key}", x


def arguments(name: str, value: Any) -> list[inspect.Parameter] | None:
    """None for what a user does not call. Annotations are dropped: their spelling varies."""
    is_class = inspect.isclass(value)
    if not callable(value) or name == "Run" or (is_class and issubclass(value, Exception)):
        return None
    is_made = is_class and not issubclass(value, tuple)
    if is_made and "__init__" not in vars(value):
        return None
    return [
        x.replace(annotation=x.empty, default=_short(x.default))
        for x in inspect.signature(value.__init__ if is_made else value).parameters.values()
        if x.name != "self"
    ]


def _short(default: Any) -> Any:
    return default if default is inspect.Parameter.empty else getattr(default, "__name__", default)


def _markdown(docstring: str) -> str:
    """A Google-style docstring. Indented equations are Markdown code as they stand."""
    blocks = []
    for block in docstring.split("\n\n"):
        title, _, body = block.partition(":\n")
        if title in ("Args", "Attributes"):
            items = re.findall(r"^    (\S+): (.*(?:\n        .*)*)", body, re.MULTILINE)
            block = "\n".join(f"- `{name}`: {' '.join(text.split())}" for name, text in items)
        elif title in ("Returns", "Raises", "Yields"):
            block = f"**{title}:** {' '.join(body.split())}"
        blocks.append(block)
    return "\n\n".join(blocks)


def api_page() -> str:
    parts = ["# API reference", _MADE]
    for module in MODULES:
        parts += [f"## {module}", _markdown(inspect.getdoc(importlib.import_module(module)) or "")]
        for name, value in members(module):
            parts.append(f"### {module.rpartition('.')[2]}.{name}")
            if (found := arguments(name, value)) is not None:
                parts.append(f"`{name.rpartition('.')[2]}{inspect.Signature(found)}`")
            parts.append(_markdown(inspect.cleandoc(value.__doc__)))
    return "\n\n".join(parts) + "\n"


def _table(schema: fields.Schema, without: tuple[type[fields.Section], ...] = ()) -> str:
    """The fields of `schema`, less those that a section inherits from a class `without`."""
    rows = ["| Field | Default | Meaning |", "|---|---|---|"]
    for name, section in schema.items():
        inherited = {x for base in without if isinstance(section, base) for x in base.model_fields}
        for field, info in fields.declared({name: section}).items():
            if (leaf := field.rpartition(".")[2]) not in inherited:
                rows.append(
                    f"| `{field}` | `{getattr(section, leaf)!r}` | {fields.described(info)} |"
                )
    return "\n".join(rows)


def fields_page() -> str:
    shared = (fields.Common, fields.PhaseFields, fields.Core)
    parts = [
        "# Config fields",
        f"{_MADE} The defaults are those from which the [bundled configs](runs.md#configs) start; "
        "`srwm-smt configs NAME --describe` prints one config's own values.",
        "## Every config",
        _table({"": fields.Common(experiment="smt"), "core": fields.Core()}),
        "Each phase has a section with these fields. Each method has its own defaults for them, "
        "and for `core`.",
        _table({"PHASE": fields.PhaseFields()}),
    ]
    for method, title in METHODS.items():
        schema = methods.schema({"experiment": method})
        phases = ", ".join(f"`{k}`" for k, x in schema.items() if isinstance(x, fields.PhaseFields))
        parts += [f"## {title}", f"Phases: {phases}.", _table(schema, shared)]
        for name, task in sorted(BUNDLED.items()) if method == "smt" else ():
            if task.model_fields.keys() > Fields.model_fields.keys():
                parts += [f"With `task.name={name}`:", _table({"task": task()}, (Fields,))]
        if method == "smt":
            parts += [
                "A registered phase also has:",
                _table({"PHASE": settings.OwnPhase()}, shared),
            ]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api_page, "fields.md": fields_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        (DOCS / file).write_text(page(), "utf-8")

"""Which way imports run, and the public names that every later release must keep."""

import ast
import dataclasses
import importlib
import inspect
import os

import pytest
from absl import flags

from srwm_smt import config
from srwm_smt.cli.commands import COMMANDS
from tests.helpers import ROOT

PACKAGE, PUBLIC = ROOT / "srwm_smt", ROOT / "tests/public.txt"
HELPERS = {"errors", "storage", "registry", "config", "fields", "run_folder", "tensor_files"}
METHOD = {"ops", "nn", "data", "training"}
RUNS = METHOD | {"smt", "fewshot", "rl", "reports"}
# Beside itself and the helpers.
MAY_IMPORT = {
    **dict.fromkeys(("ops", "data", "reports", *HELPERS), frozenset()),
    **dict.fromkeys(("nn", "bench", "training"), frozenset({"ops"})),
    **dict.fromkeys(("smt", "fewshot", "rl"), METHOD),
    "runs": RUNS,
    "sweeps": {"runs", "reports"},
    "doctor": METHOD | {"runs", "bench"},
    "cli": RUNS | {"runs", "sweeps", "bench", "doctor", "srwm_smt"},
}


def imported(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            paths = [(prefix + alias.name).split(".") for alias in node.names]
            yield from (path[:2][-1] for path in paths if path[0] == "srwm_smt")


@pytest.mark.parametrize("part", sorted(x.stem for x in PACKAGE.glob("[a-z]*") if x.stem != "py"))
def test_imports_run_one_way(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    found = {name for file in files for name in imported(file)}
    assert files
    assert found <= {part, "__version__", *HELPERS, *MAY_IMPORT[part]}


def described(name, value):
    """With no annotations, whose spelling depends on the libraries' versions."""
    is_class = inspect.isclass(value)
    if is_class and issubclass(value, Exception):
        return [f"{name}({value.__base__.__name__})"]
    if not callable(value):
        return [name]
    is_made = is_class and not (issubclass(value, tuple) or dataclasses.is_dataclass(value))
    signature = inspect.signature(value.__init__ if is_made else value)
    plain = [
        x.replace(annotation=x.empty, default=getattr(x.default, "__name__", x.default))
        if x.default is not x.empty
        else x.replace(annotation=x.empty)
        for x in signature.parameters.values()
        if x.name != "self"
    ]
    # Only the library makes a Run.
    lines = [name if name.endswith(".Run") else f"{name}{inspect.Signature(plain)}"]
    for member, x in vars(value).items() if is_class else ():
        if not member.startswith("_") or member == "__call__":
            lines += described(f"{name}.{member}", x)
    return lines


def test_the_public_names_and_signatures_are_the_listed_ones():
    lines = []
    for name in ("srwm_smt", *(f"srwm_smt.{x}" for x in ("ops", "nn", "smt", "bench"))):
        module = importlib.import_module(name)
        for member in module.__all__:
            lines += described(f"{name}.{member}", getattr(module, member))
    for name, command in COMMANDS.items():
        command.define(values := flags.FlagValues())
        lines += [" ".join(["srwm-smt", name, *(f"--{flag}" for flag in values)])]
    fields = {}
    for name in config.bundled():
        loaded = config.load_config(name)
        fields.setdefault(loaded.experiment, set()).update(config.flatten(loaded))
        lines += [f"config {name}"]
    for method, names in fields.items():
        sections = sorted({name.rpartition(".")[0] for name in names})
        own = {x: sorted(y for y in names if y.rpartition(".")[0] == x) for x in sections}
        lines += [f"{method} fields: {' '.join(section)}" for section in own.values()]
    if os.environ.get("SRWM_SMT_WRITE_PUBLIC"):
        PUBLIC.write_text("\n".join(lines) + "\n", "utf-8")
    assert lines == PUBLIC.read_text("utf-8").splitlines()
    assert (PACKAGE / "py.typed").exists()

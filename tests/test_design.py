"""Who may import what, and a snapshot of the public names."""

import ast
import importlib
import inspect
import json
import os
import re
import subprocess
import sys

import pytest
from absl import flags

from srwm_smt import config
from srwm_smt.cli.commands import COMMANDS
from tests.helpers import ROOT

PACKAGE, PUBLIC = ROOT / "srwm_smt", ROOT / "tests/public.txt"
HELPERS = {"errors", "storage", "registry", "config", "fields", "run_folder", "tensor_files"}
HELPERS |= {"allocator", "migrations"}
METHOD = {"ops", "nn", "data", "training"}
RUNS = METHOD | {"tasks", "smt", "fewshot", "rl", "reports"}
# Beside itself and the helpers.
MAY_IMPORT = {
    **dict.fromkeys(("ops", "data", "environments", "reports", *HELPERS), frozenset()),
    **dict.fromkeys(("nn", "training"), frozenset({"ops"})),
    "bench": {"ops", "nn"},
    "tasks": {"data"},
    "smt": METHOD | {"tasks"},
    "fewshot": METHOD,
    "rl": METHOD | {"environments"},
    "runs": RUNS,
    "sweeps": {"data", "runs", "reports"},
    "doctor": METHOD | {"runs", "bench"},
    "cli": RUNS | {"runs", "sweeps", "bench", "doctor", "srwm_smt"},
}
PACKAGES = ("srwm_smt", *(f"srwm_smt.{x}" for x in ("ops", "nn", "smt", "bench")))
# Released config files import these.
CONFIG_MODULES = (
    "srwm_smt.smt.recipes",
    *(f"srwm_smt.{x}.{y}" for x in ("fewshot", "rl") for y in ("recipes", "settings")),
)
USERS = ("configs/**/*.py", "experiments/**/*.py", "notebooks/*.ipynb")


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


def test_the_mathematics_does_not_import_the_trainer():
    code = "import sys, srwm_smt.smt; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "srwm_smt.smt.losses" in loaded
    assert not [name for name in loaded if name.startswith("srwm_smt.training")]


def public_members(name):
    """A module's `__all__`, or else the functions that it defines without an underscore."""
    module = importlib.import_module(name)
    own = [k for k, x in vars(module).items() if inspect.isfunction(x) and x.__module__ == name]
    return getattr(module, "__all__", sorted(x for x in own if not x.startswith("_")))


def is_public(path):
    modules = (*PACKAGES, *CONFIG_MODULES)
    module = max((x for x in modules if f"{path}.".startswith(f"{x}.")), key=len)
    member = path.removeprefix(module).split(".")[1:2]
    return set(member) <= {"__version__", *public_members(module)}


def private_uses(source):
    """The private names that `source` imports or reaches, and its ways around this check."""
    nodes, names, paths = list(ast.walk(ast.parse(source))), {}, set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            names[alias.asname or alias.name] = path
            paths.add(path)
    attributes = [x for x in nodes if isinstance(x, ast.Attribute)]
    inner = {x.value for x in attributes}
    for node in set(attributes) - inner:
        first, _, rest = re.match(r"[\w.]*", ast.unparse(node))[0].partition(".")
        paths.add(f"{names.get(first, first)}.{rest}")
    tools = {"tools", *(file.stem for file in ROOT.glob("tools/*.py"))}
    found = {x for x in paths if x.split(".")[0] == "srwm_smt" and not is_public(x)}
    found |= {x for x in names.values() if x.split(".")[0] in tools}
    found |= {x for x in paths if x == "importlib.import_module"}
    return found | {
        ast.unparse(x)
        for x in attributes
        if x.attr.startswith("_")
        and not x.attr.endswith("__")
        and x.attr not in ("_asdict", "_fields", "_replace")  # Public on a named tuple.
        and ast.unparse(x.value) != "self"
    }


@pytest.mark.parametrize("pattern", USERS)
def test_configs_experiments_and_notebooks_use_public_names_only(pattern):
    found = {}
    for file in ROOT.glob(pattern):
        source = file.read_text("utf-8")
        if file.suffix == ".ipynb":
            cells = [x for x in json.loads(source)["cells"] if x["cell_type"] == "code"]
            source = "\n".join("".join(cell["source"]) for cell in cells)
        found[str(file.relative_to(ROOT))] = private_uses(source)
    assert found
    assert not {file: names for file, names in found.items() if names}


@pytest.mark.parametrize(
    "source",
    [
        "import srwm_smt.training.mesh",
        "from srwm_smt import config",
        "from srwm_smt.smt import settings",
        "from srwm_smt.smt.teacher import Teacher",
        "import srwm_smt; srwm_smt.runs.methods.resolve(x)",
        "from srwm_smt import smt as s; s.losses.squared_error",
        "from srwm_smt.smt import recipes; recipes.settings.defaults()",
        "run._experiment",
        "from importlib import import_module",
        "from step_timing import time_phase",
    ],
)
def test_a_private_use_is_found(source):
    assert private_uses(source)


def described(name, value):
    """With no annotations, whose spelling depends on the libraries' versions."""
    is_class = inspect.isclass(value)
    if is_class and issubclass(value, Exception):
        return [f"{name}({value.__base__.__name__})"]
    if not callable(value):
        return [name]
    is_made = is_class and not issubclass(value, tuple)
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
    for name in (*PACKAGES, *CONFIG_MODULES):
        module = importlib.import_module(name)
        for member in public_members(name):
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

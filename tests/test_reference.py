"""The manual's generated pages are current, and the docstrings behind them are complete."""

import inspect
import re

import pytest

from srwm_smt import cli, config, fields
from srwm_smt.runs import methods
from tools import reference


@pytest.mark.parametrize("name", reference.PAGES)
def test_a_generated_page_is_current(name):
    stored = (reference.DOCS / name).read_text("utf-8")
    assert stored == reference.PAGES[name](), "Run python tools/reference.py"


@pytest.mark.parametrize("module", reference.MODULES)
def test_public_docstrings_describe_every_argument_and_result(module):
    gaps = []
    for name, value in reference.members(module):
        text = inspect.cleandoc(value.__doc__)
        described = set(re.findall(r"^    \**(\w+): ", text, re.MULTILINE))
        gaps += [
            f"{name}: {x.name}"
            for x in reference.arguments(name, value) or ()
            if x.name not in described
        ]
        if inspect.isfunction(value) and value.__annotations__["return"] and "Returns:" not in text:
            gaps.append(f"{name}: Returns")
    assert not gaps


@pytest.mark.parametrize("name", config.bundled())
def test_every_field_of_a_bundled_config_is_declared_with_its_help(name):
    loaded = config.load_config(name)
    declared = fields.declared(methods.schema(loaded))
    assert declared.keys() == config.flatten(loaded).keys()
    assert all(info.description for info in declared.values())


def test_the_command_describes_each_field(capsys):
    cli.main(["configs", "smt/needle", "--config.eval.batch_size=1e1", "--describe"])
    assert (
        "eval.batch_size = 10\n    Sequences evaluated at once. (> 0, may change on resuming)\n"
        in capsys.readouterr().out
    )

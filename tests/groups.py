"""The long checks in groups, each of which CI runs only when a file that it watches has changed.

A clone does not say where a change began. So passed.json holds a digest of each group's files as
they were when it last passed, and a group is due when its digest differs.

    python -m tests.groups                    # prints the groups that are due
    python -m tests.groups --record [NAME]    # marks one as passed, or all that have tests
"""

import hashlib
import json
import re
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PASSED = "tests/passed.json"


class Group(NamedTuple):
    """Patterns with spaces between. A group also watches its own tests, and the locks."""

    tests: str
    watches: str


_INSTALL = (
    "Makefile pyproject.toml requirements.txt setup.py tools/environments.py tests/installs.py"
)
_KERNELS = "srwm_smt/ops/**/*"
GROUPS = {
    "kernels": Group("tests/ops/*", _KERNELS),
    "compilers": Group("", "srwm_smt/ops/pallas/* tools/compile_kernels.py"),
    "cards": Group(
        "tests/test_cards.py", f"{_KERNELS} srwm_smt/nn/* srwm_smt/smt/teacher.py tests/cards.py"
    ),
    "recall": Group(
        "tests/nn/test_recall.py tests/nn/test_long_streams.py", "srwm_smt/nn/* configs/formal/*"
    ),
    "doctor": Group("tests/test_doctor.py", "srwm_smt/doctor/*"),
    "installs": Group("tests/test_install.py", _INSTALL),
    "notebooks": Group("tests/test_notebooks.py", f"notebooks/*.ipynb tests/colab.txt {_INSTALL}"),
    "manual": Group("tests/test_docs.py", "README.md docs/*.md"),
    "processes": Group(
        "tests/test_pods.py", "srwm_smt/training/* srwm_smt/runs/l*.py srwm_smt/rl/collector.py"
    ),
    "smt": Group(
        "tests/smt/*.py tests/test_learning.py tests/test_travel.py", "srwm_smt/smt/* configs/smt/*"
    ),
    "fewshot": Group("tests/fewshot/*.py", "srwm_smt/fewshot/* configs/fewshot/*"),
    "rl": Group("tests/rl/*.py", "srwm_smt/rl/* configs/rl/*"),
    "studies": Group("tests/test_studies.py", "experiments/studies/*"),
}


def files(patterns, root=ROOT):
    found = {file for pattern in patterns.split() for file in root.glob(pattern)}
    return sorted(x for x in found if x.is_file() and x.suffix not in (".pyc", ".so"))


def digest(group, root=ROOT):
    total = hashlib.sha256()
    for file in files(f"{group.tests} {group.watches} locks/*", root):
        text = file.read_text("utf-8")
        if file.suffix == ".md":  # Only a page's examples are run.
            text = "".join(re.findall(r"```.*?```", text, re.DOTALL))
        total.update(f"{file.relative_to(root).as_posix()}\0{text}\0".encode())
    return total.hexdigest()[:16]


def due(root=ROOT):
    passed = json.loads((root / PASSED).read_text("utf-8"))
    return [name for name, group in GROUPS.items() if passed.get(name) != digest(group, root)]


def record(names, root=ROOT):
    passed = json.loads((root / PASSED).read_text("utf-8"))
    passed |= {name: digest(GROUPS[name], root) for name in names}
    (root / PASSED).write_text(json.dumps(passed, indent=2, sort_keys=True) + "\n", "utf-8")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--record"]:
        record(sys.argv[2:] or [name for name, group in GROUPS.items() if group.tests])
    else:
        print(*due(), sep="\n")

"""Which long checks a change makes due."""

import shutil

import pytest

from tests import groups


@pytest.mark.parametrize("name", groups.GROUPS)
def test_every_pattern_finds_a_file(name):
    for pattern in " ".join(groups.GROUPS[name]).split():
        assert groups.files(pattern), pattern


@pytest.mark.parametrize(
    ("file", "added", "due"),
    [
        ("srwm_smt/reports/page.py", "#", []),
        ("README.md", "More prose.", []),
        ("README.md", "```sh\nmake\n```", ["manual"]),
        ("srwm_smt/ops/cpu/new.h", "//", ["kernels", "cards"]),
        ("srwm_smt/ops/pallas/mosaic.py", "#", ["kernels", "compilers", "cards"]),
        ("tests/test_pods.py", "#", ["processes"]),
        ("locks/newest.txt", "#", list(groups.GROUPS)),
    ],
)
def test_a_change_makes_due_the_groups_that_watch_it(tmp_path, file, added, due):
    for folder in ("srwm_smt", "locks"):
        shutil.copytree(groups.ROOT / folder, tmp_path / folder)
    (tmp_path / "tests").mkdir()
    (tmp_path / "README.md").write_text("```sh\nls\n```\n")
    (tmp_path / groups.PASSED).write_text("{}")
    groups.record(groups.GROUPS, tmp_path)
    with (tmp_path / file).open("a") as text:
        text.write(added)
    assert groups.due(tmp_path) == due

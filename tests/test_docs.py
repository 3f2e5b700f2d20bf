"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest

import srwm_smt
from tests.helpers import ROOT, encoded, pattern, write_files

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch, real_data):
    monkeypatch.chdir(tmp_path)
    if page.name == "fewshot.md":  # Its example goes on from a run and a few images.
        srwm_smt.train("fewshot/omniglot:smoke", "runs/omniglot", data_dir=real_data("omniglot"))
        names = ["alpha.png", "beta.png", "beta_2.jpg", "unknown.png"]
        write_files(tmp_path, {name: encoded(pattern(i, 0)) for i, name in enumerate(names)})
    for example in examples(page):
        exec(example, {"__name__": "example"})


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text("utf-8"), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors

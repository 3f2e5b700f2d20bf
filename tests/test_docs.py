"""The manual is short, its examples run, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

import srwm_smt
from srwm_smt import cli
from srwm_smt.bench import suite
from srwm_smt.runs import methods
from tests.helpers import ROOT, encoded, examples, normal, pattern, pattern_files, write_files

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
# .ci/run and test_install.py run these.
SETUP = ("make", "pip", "source", "sudo")


def pages_with(language):
    pages = [page for page in PAGES if examples(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def users_folder(tmp_path, monkeypatch, real_data):
    """Has the files that the examples name. Gives a `load_config` for short smoke runs."""
    real_data("omniglot", "miniimagenet", "cifar100", "mnist", "tinystories", "ett")
    real_data("tinyshakespeare")
    pictures = ["alpha.png", "beta.png", "beta_2.jpg", "unknown.png"]
    write_files(tmp_path, {name: encoded(pattern(i, 0)) for i, name in enumerate(pictures)})
    write_files(tmp_path / "photos", pattern_files(15, 6))
    (tmp_path / "book.txt").write_text("Once upon a time there was a cat. " * 200)
    (np.arange(9000, dtype="<u2") % 50).tofile(tmp_path / "ids.bin")
    np.save(tmp_path / "series.npy", normal(0, 40, 16, 2))
    (tmp_path / "posts.jsonl").write_text('{"text": "Once upon a time there was a cat."}\n' * 200)
    for name in ("load.csv", "recent.csv"):
        np.savetxt(tmp_path / name, normal(0, 400), header="load", comments="")
    table = np.column_stack([np.arange(120) % 15, normal(0, 120, 2)])
    np.savetxt(tmp_path / "embeddings.csv", table, delimiter=",", header="label,x,y", comments="")
    monkeypatch.chdir(tmp_path)

    def shortened(name, overrides=None, load=srwm_smt.load_config):
        if overrides is None:  # One config file loads another.
            return load(name)
        config = load(name if ":" in name else f"{name}:smoke", overrides)
        for phase in methods.phase_names(methods.resolve(config)):
            config[phase].steps = min(config[phase].steps, 4)
        if "test_sequences" in config.eval:
            config.eval.update(batch_size=2, valid_sequences=2, test_sequences=2)
        return config

    return shortened


@pytest.mark.slow
@pages_with("python")
def test_python_examples_run(page, users_folder):
    if page.name == "fewshot.md":  # Its example goes on from a run.
        srwm_smt.train(users_folder("fewshot/omniglot", {}), "runs/omniglot")
    names = {"__name__": "__main__"}
    for example in examples(page, "python"):
        exec(example, names)
    assert "run" not in names or names["run"].results["finished"]


@pytest.mark.slow
@pages_with("sh")
def test_commands_run(page, users_folder, monkeypatch, request):
    lines = "".join(examples(page, "sh")).replace("\\\n", " ").splitlines()
    if "procgen" in "".join(lines):
        request.getfixturevalue("envpool")
    monkeypatch.setattr(srwm_smt, "load_config", users_folder)
    monkeypatch.setattr(
        suite, "run", lambda names, *_, run=suite.run: run(names, [suite.parse_shape("1x8x1x4")], 1)
    )
    for program, *words in (shlex.split(line, comments=True) for line in lines):
        if program == "srwm-smt":
            cli.main(words)
        elif program == "python":  # Benchmarks and studies take minutes to hours.
            checked = [sys.executable, ROOT / words[0], *words[1:], "--only_check_args"]
            subprocess.run(checked, check=True)
        elif program not in SETUP:
            assert "--dry_run" in words
            subprocess.run([ROOT / program, *words], check=True)


@every_page
def test_links_lead_to_a_file_and_a_heading(page):
    links = re.findall(r"\[([^][]*)\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8"))
    for label, path, anchor in links:
        text = (page.parent / (path or page.name)).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
        assert not anchor or anchor in anchors
        if path.endswith(".py") and (name := re.fullmatch(r"`(\w+)`", label)):
            assert re.search(rf"(def|class) {name[1]}\b", text), label


def test_the_written_manual_can_be_read_in_an_hour():
    written = [page for page in PAGES if page.name not in ("CHANGELOG.md", "api.md", "fields.md")]
    assert len(written) <= 14
    assert sum(len(page.read_text("utf-8").split()) for page in written) <= 18_000

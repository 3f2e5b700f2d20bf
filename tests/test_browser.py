"""Each method's report, in Chromium with no network."""

import shutil

import pytest

import srwm_smt
from srwm_smt.run_folder import RunFolder
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

MARKUP = '<img src=x onerror="document.title=1">'
FLAGS = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
    if not program:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS)


@pytest.mark.parametrize("method", ["smt", "fewshot", "rl"])
def test_a_report_loads_offline_and_shows_markup_as_text(browser, method, tmp_path):
    folder = RunFolder(shutil.copytree(ROOT / "tests/formats/1" / method, tmp_path / MARKUP))
    if method == "smt":
        folder.write("samples.json", [{"prompt": f"</pre>{MARKUP}", "output": MARKUP}])
    address = srwm_smt.report(folder.path, tmp_path / "page.html").as_uri()
    page, requests = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(address)
    assert [x for x in requests if not x.startswith("data:")] == [address]
    assert MARKUP in page.title()
    assert page.inner_text("h1").strip() == MARKUP
    if method == "smt":
        assert page.inner_text("pre") == f"</pre>{MARKUP}{MARKUP}"
    widths = page.eval_on_selector_all("img", "all => all.map(x => x.naturalWidth)")
    assert len(widths) > 3
    assert all(widths)

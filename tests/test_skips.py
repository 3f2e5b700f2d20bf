"""With --require-all, which CI passes, a missing requirement cannot pass as a skip."""

import pytest

pytest_plugins = ["pytester"]

TESTS = """
import pytest

def test_data(real_data):
    real_data("absent")

@pytest.mark.skipif(True, reason="needs a program")
def test_program():
    pass

def test_hardware():
    pytest.skip("this processor has no avx512")
"""


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [([], {"skipped": 4}), (["--require-all"], {"skipped": 1, "failed": 1, "errors": 2})],
)
def test_only_a_skip_for_the_hardware_passes(pytester, flags, outcomes):
    pytester.makepyfile(test_some=TESTS, test_package="import pytest; pytest.importorskip('a_b')")
    pytester.makeconftest(
        "from tests.conftest import real_data, pytest_addoption, "
        "pytest_make_collect_report, pytest_runtest_makereport"
    )
    pytester.runpytest("--continue-on-collection-errors", *flags).assert_outcomes(**outcomes)

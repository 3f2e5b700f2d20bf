"""A module that imports this fixture gets reports with empty pictures, which are far quicker."""

import pytest

from srwm_smt.reports import charts


@pytest.fixture(autouse=True, scope="module")
def plotless():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "plot", lambda *_: "data:,")
        yield

"""Splits a test's cases between `make test` and `make test-all`."""

import pytest


def cases(names, rows, quick):
    """`parametrize`, with each row slow unless `quick(*row)`. A row of one name is its value."""
    rows = [row if " " in names else (row,) for row in rows]
    marked = [pytest.param(*row, marks=[] if quick(*row) else pytest.mark.slow) for row in rows]
    return pytest.mark.parametrize(names.split(), marked)

"""A host's rows of a batch are those of the whole batch."""

import chex
import numpy as np
import pytest

from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.data.sources import Generated, Rows, Stream, masked, spread
from tests.tasks.helpers import generator

IDS = np.random.default_rng(0).integers(9, size=1000)
ROWS = IDS.reshape(-1, 20)
SOURCES = {
    "stream": Stream(IDS[:-1], IDS[1:], 3),
    "rows": Rows(lambda i: masked(ROWS[i], ROWS[i] + 1), len(ROWS), spread),
    "generated": Generated(generator("parity", length=12)),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_hosts_rows_are_those_of_the_whole_batch(name):
    def draw(*rows):
        at_start, window = np.arange(8) % 3 == 0, Window(3, 5, memories=2)
        return SOURCES[name].windows(np.random.default_rng(0), at_start, window, *rows)

    for rows in np.split(np.arange(8), 2):
        chex.assert_trees_all_equal(draw(rows), Sequences(*(x[rows] for x in draw())))

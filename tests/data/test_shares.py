"""A host's rows of a batch are those of the whole batch."""

import functools

import chex
import numpy as np
import pytest

from srwm_smt.data import synthetic
from srwm_smt.data.sequences import Sequences, Window
from srwm_smt.data.streams import Rows, Stored, Stream

IDS = np.random.default_rng(0).integers(9, size=1000)
SOURCES = {
    "stream": Stored(lambda: {"train": Stream(IDS[:-1], IDS[1:], 3)}, 8),
    "rows": Stored(
        lambda: {
            "train": Rows(IDS.reshape(-1, 20), IDS.reshape(-1, 20) + 1, np.arange(len(IDS) // 20))
        },
        8,
    ),
    "generated": synthetic.Generated(functools.partial(synthetic.parity, length=12), 2),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_hosts_rows_are_those_of_the_whole_batch(name):
    def draw(*rows):
        at_start, window = np.arange(8) % 3 == 0, Window(3, 5, memories=2)
        return SOURCES[name].windows(np.random.default_rng(0), at_start, window, *rows)

    for rows in np.split(np.arange(8), 2):
        chex.assert_trees_all_equal(draw(rows), Sequences(*(x[rows] for x in draw())))

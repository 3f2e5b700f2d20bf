import functools

import numpy as np
import pytest

from srwm_smt import InputError
from srwm_smt.data import synthetic
from srwm_smt.data.sequences import Sequences, Window, cut_windows

needle = functools.partial(synthetic.needle, length=32, symbols=16)


def test_the_needle_follows_the_first_zero_and_is_the_only_target():
    batch = needle(np.random.default_rng(0), 2000)
    where = (batch.inputs == 0).argmax(1) + 1
    assert set(where) == set(range(1, 16))
    assert ((batch.inputs == 0).sum(1) == 2).all()
    assert (batch.inputs[:, -1] == 0).all()
    np.testing.assert_array_equal(batch.targets[:, -1], batch.inputs[np.arange(2000), where])
    np.testing.assert_array_equal(batch.target_mask.sum(0), [0] * 31 + [2000])
    assert set(batch.targets[:, -1]) == set(range(1, 17))


def test_a_needle_needs_room():
    with pytest.raises(InputError, match="length ≥ 4"):
        needle(np.random.default_rng(0), 1, length=3)


def test_a_lone_target_gets_more_than_its_turn():
    rng = np.random.default_rng(0)
    batch = synthetic.Generated(needle).windows(rng, np.zeros(4000, bool), Window(1, 1, 1))
    assert batch.target_mask[:, 0].mean() == pytest.approx(1 / 8 + 7 / 8 / 33, abs=0.02)


def test_held_out_sets_are_fixed_and_distinct():
    source = synthetic.Generated(needle)
    valid, test = (source.held_out(split, 64).inputs for split in ("valid", "test"))
    np.testing.assert_array_equal(test, source.held_out("test", 64).inputs)
    assert not set(map(bytes, valid)) & set(map(bytes, test))


@pytest.mark.parametrize(("memories", "offsets"), [(1, range(7)), (3, range(5)), (7, [0])])
def test_windows_reach_every_memory_and_mask_what_lies_outside(memories, offsets):
    counting, mask = np.tile(np.arange(6), (500, 1)), np.ones((500, 6), bool)
    at_start = np.arange(500) < 100
    sequences = Sequences(counting, counting + 10, mask, mask)
    batch = cut_windows(np.random.default_rng(0), sequences, at_start, Window(6, 8, memories))
    read = batch.input_mask[:, :6].sum(1)
    assert set(read) == set(offsets)
    assert not read[at_start].any()
    positions = read[:, None] + np.arange(-6, 8)
    np.testing.assert_array_equal(batch.input_mask, (positions >= 0) & (positions < 6))
    np.testing.assert_array_equal(
        batch.targets[batch.target_mask], positions[batch.input_mask] + 10
    )

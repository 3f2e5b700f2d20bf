import numpy as np
import pytest

from srwm_smt import InputError, smt
from srwm_smt.data.sequences import Sequences, Window, cut_windows
from tests.tasks.helpers import generator

needle = generator("needle", length=32)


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
    with pytest.raises(InputError, match=r"task\.length must be at least 4; got"):
        generator("needle", length=3)


def test_a_lone_target_gets_more_than_its_turn():
    rng = np.random.default_rng(0)
    batch = smt.token_task(needle, 17).source.windows(rng, np.zeros(4000, bool), Window(1, 1, 1))
    assert batch.target_mask[:, 0].mean() == pytest.approx(1 / 8 + 7 / 8 / 33, abs=0.02)
    window = Window(1, 1, 1, target_share=1.0)
    batch = smt.token_task(needle, 17).source.windows(rng, np.zeros(100, bool), window)
    assert batch.target_mask[:, 0].all()


def test_held_out_sets_are_fixed_and_distinct():
    source = smt.token_task(needle, 17).source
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


def rows(name, **settings):
    """Each of 300 sequences, as its inputs and a dict of its targets by position."""
    batch = generator(name, **settings)(np.random.default_rng(0), 300)
    assert batch.input_mask.all()
    assert batch.inputs.shape == batch.targets.shape == (300, settings["length"])
    return [
        (x.tolist(), {int(t): y[t] for t in np.flatnonzero(asked)})
        for x, y, _, asked in zip(*batch, strict=True)
    ]


def test_label_noise_replaces_its_share_of_the_needles():
    found = rows("needle", length=8, label_noise=0.4)
    wrong = [targets[7] != x[x.index(0) + 1] for x, targets in found]
    assert np.mean(wrong) == pytest.approx(0.4 * 15 / 16, abs=0.06)


@pytest.mark.parametrize("reverse", [False, True])
def test_copy_repeats_the_string_after_the_zero(reverse):
    for x, targets in rows("copy", length=8, symbols=5, reverse=reverse):
        string = x[:4][::-1] if reverse else x[:4]
        assert targets == dict(enumerate(string, 4))
        assert (x[4:], min(string) > 0) == ([0, *string[:3]], True)


def test_stack_agrees_with_a_list():
    free_pops = []
    for x, targets in rows("stack", length=24, symbols=4, depth=3):
        held, expected = [], {}
        for t, symbol in enumerate(x):
            if 0 < len(held) < 3:
                free_pops.append(symbol == 0)
            if symbol:
                held.append(symbol)
            else:
                expected[t] = held.pop()
            assert len(held) <= 3
        assert targets == expected
    assert np.mean(free_pops) == pytest.approx(0.5, abs=0.03)


def test_keys_never_collide_and_the_targets_are_the_asked_keys_value():
    asked = set()
    for x, targets in rows("keys_values", length=19, symbols=2, pairs=4, string_length=2):
        table = {tuple(x[i : i + 2]): x[i + 2 : i + 4] for i in range(0, 16, 4)}
        assert set(table) == {(1, 1), (1, 2), (2, 1), (2, 2)}
        assert targets == dict(enumerate(table[tuple(x[16:18])], 17))
        assert set(targets.values()) <= {3, 4}
        asked.add(list(table).index(tuple(x[16:18])))
    assert asked == {0, 1, 2, 3}


def test_modular_sequences_each_follow_one_rule_below_the_difficulty():
    used = set()
    for x, targets in rows("modular", length=15, symbols=10, examples=8, difficulty=0.3):
        assert list(targets) == list(range(0, 15, 2))
        assert x[1::2] == list(targets.values())[:-1]
        fitting = [
            (a, b)
            for a, b in np.ndindex(3, 3)
            if all((a * x[t] + b) % 10 == y for t, y in targets.items())
        ]
        used.add(fitting[0])
    assert len(used) == 9


def test_parity_counts_the_ones():
    for x, targets in rows("parity", length=6):
        assert targets == {t: x[: t + 1].count(1) % 2 for t in range(6)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda x: x._replace(inputs=x.inputs + 20),
            "whole numbers from 0 to 16, got int32 from 20",
        ),
        (lambda x: x._replace(targets=x.targets / 2), "got float64"),
        (lambda x: x._replace(target_mask=x.target_mask[0]), r"four arrays of \[3, T\]"),
    ],
)
def test_a_generators_mistakes_are_named(change, message):
    source = smt.token_task(lambda rng, count: change(needle(rng, count)), 17).source
    with pytest.raises(InputError, match=message):
        source.held_out("test", 3)

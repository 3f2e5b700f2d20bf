import chex
import numpy as np
import pytest
from scipy import stats

from srwm_smt import InputError
from srwm_smt.data import episodes
from srwm_smt.data.image_sets import ImageSet


def numbered(counts, **options):
    """A set of 2×2 images, whose top left pixel is its row's number and the others zero."""
    pixels, ends = np.zeros((sum(counts), 2, 2, 1), np.uint8), np.cumsum(counts)
    pixels[:, 0, 0, 0] = np.arange(sum(counts))
    classes = {f"c{i}": range(end - counts[i], end) for i, end in enumerate(ends)}
    return ImageSet("the set", pixels, classes, **{"channels": 1} | options)


def class_of(images, items):
    return np.searchsorted(images.starts, items, "right") - 1


def assert_uniform(values, count):
    counts = np.bincount(values.ravel())
    assert len(counts) == count
    assert stats.chisquare(counts).pvalue > 1e-3


def test_every_ordered_choice_is_equally_likely():
    chosen = episodes.distinct(np.random.default_rng(0), np.full(12_000, 5), 3)
    assert all(len(set(row)) == 3 for row in chosen)
    assert_uniform(np.unique(chosen, axis=0, return_inverse=True)[1], 60)


@pytest.mark.parametrize(("ways", "shots", "queries"), [(5, 1, 1), (3, 4, 7)])
def test_synchronous_episodes_follow_the_protocol(ways, shots, queries):
    images, n = numbered([7, 9, 8, 7, 12, 7]), ways * shots
    drawn = episodes.synchronous(np.random.default_rng(0), 2000, images, ways, shots, queries)
    chex.assert_shape(list(drawn), (2000, n + queries))
    classes = class_of(images, drawn.inputs)
    for items, found, targets in zip(drawn.inputs, classes, drawn.targets, strict=True):
        assert len(set(items)) == len(items)
        assert len(set(zip(found, targets, strict=True))) == len(set(found)) == ways
        assert np.bincount(targets[:n]).tolist() == [shots] * ways
    assert (drawn.shown[:, :n] == drawn.targets[:, :n]).all()
    assert not drawn.shown[:, n:].any()
    assert (drawn.scored == (np.arange(n + queries) >= n)).all()
    # Neither the position nor the class gives the answer away, and any image may be asked.
    assert_uniform(drawn.targets[:, n] * ways + drawn.targets[:, n - 1], ways * ways)
    assert_uniform(drawn.targets[:, n] * 6 + classes[:, n], ways * 6)
    assert_uniform(drawn.inputs[classes[:, n] == 0, n], 7)


@pytest.mark.parametrize("share_labels", [True, False])
def test_tasks_come_in_turn_and_queries_from_all(share_labels):
    images, options = numbered([4] * 9), {"tasks": 3, "share_labels": share_labels}
    drawn = episodes.synchronous(np.random.default_rng(0), 1000, images, 2, 2, 1, **options)
    classes, task = class_of(images, drawn.inputs), np.arange(12) // 4
    for found, targets in zip(classes, drawn.targets, strict=True):
        assert len(set(zip(found, targets, strict=True))) == len(set(found)) == 6
        assert len(set(zip(found[:12], task, strict=True))) == 6
    labels = np.sort(drawn.shown[:, :12].reshape(-1, 3, 4)).reshape(-1, 12)
    assert (labels == np.arange(12) // 2 % (2 if share_labels else 6)).all()
    assert_uniform(task[(classes == classes[:, -1:]).argmax(1)], 3)


def test_ordered_tasks_are_the_first_classes_in_turn():
    images, rng = numbered([3] * 7), np.random.default_rng(0)
    drawn = episodes.synchronous(rng, 50, images, 2, 2, 1, tasks=3, in_order=True)
    classes = class_of(images, drawn.inputs)
    assert (classes[:, :12] // 2 == np.arange(12) // 4).all()
    assert (drawn.targets == classes % 2).all()


def test_a_stream_joins_trimmed_segments_and_delays_its_labels():
    sets = [numbered([4] * 3), numbered([5] * 4)]
    order, trim = np.array([[0, 1], [1, 0]]), np.array([[0, 5], [3, 1]])
    whole, drawn = (
        episodes.delayed(np.random.default_rng(0), sets, 3, 4, order, x) for x in (0 * trim, trim)
    )
    for b, kept in enumerate([np.r_[:12, 12:19], np.r_[:9, 12:23]]):
        assert drawn.real[b].tolist() == [True] * len(kept) + [False] * (24 - len(kept))
        for field in ("inputs", "sources", "targets"):
            assert (getattr(drawn, field)[b, : len(kept)] == getattr(whole, field)[b, kept]).all()
        assert drawn.shown[b].tolist() == [0, *drawn.targets[b, :-1]]
        for source, steps in zip(order[b], (slice(12), slice(12, 24)), strict=True):
            assert (whole.sources[b, steps] == source).all()
            found = class_of(sets[source], whole.inputs[b, steps])
            assert len(set(zip(found, whole.targets[b, steps], strict=True))) == 3
            assert len(set(whole.inputs[b, steps])) == 12
    tables = [np.arange(12), 100 + np.arange(20)]
    assert (episodes.gather(tables, drawn).inputs == drawn.inputs + 100 * drawn.sources).all()


def test_pairs_are_two_images_of_a_class():
    sets = [numbered([2] * 3), numbered([3] * 9)]
    drawn = episodes.pairs(np.random.default_rng(0), 10, sets)
    assert (drawn.inputs[:, 0] != drawn.inputs[:, 1]).all()
    rows = zip(*(x.ravel() for x in (drawn.inputs, drawn.sources, drawn.targets)), strict=True)
    found = {(source, class_of(sets[source], item), target) for item, source, target in rows}
    assert len(found) == len(np.unique(drawn.targets)) == 3 + 5


def test_turns_are_classes_of_their_own():
    images = numbered([2, 3], turns=4, invert=True, channels=3)
    assert images.counts.tolist() == [2, 3] * 4
    found = 255 - images[np.array([[3, 8], [13, 18]])]
    chex.assert_shape(found, (2, 2, 2, 2, 3))
    corners = [[3, 0, 0, 0], [0, 0, 3, 0], [0, 0, 0, 3], [0, 3, 0, 0]]
    assert found[..., 2].reshape(4, 4).tolist() == corners


def test_too_few_classes_or_images_are_named():
    with pytest.raises(InputError, match=r"the set has 2 classes \(c0, c1\), too few for a 3-way"):
        episodes.check_enough(numbered([5, 5]), 3, 2)
    with pytest.raises(InputError, match="'c1' in the set has 1 images, and an episode needs 2"):
        episodes.check_enough(numbered([5, 1, 5]), 3, 2)

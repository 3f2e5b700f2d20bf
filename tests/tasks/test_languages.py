"""Each language's words and targets, against its definition read one symbol at a time."""

import collections
import itertools
import re

import numpy as np
import pytest

from srwm_smt import InputError, load_config, smt
from srwm_smt.tasks import languages
from tests.tasks.helpers import generator

ORDERS = list(itertools.permutations(range(3)))


def drawn(language, shortest=1, longest=13, count=300):
    rng = np.random.default_rng(0)
    batch = languages.words(rng, count, language=language, shortest=shortest, longest=longest)
    np.testing.assert_array_equal(batch.input_mask, batch.target_mask)
    return [("".join(map(str, x[m])), y[m].tolist()) for x, y, m, _ in zip(*batch, strict=True)]


def depth(word, brackets="01"):
    return word.count(brackets[0]) - word.count(brackets[1])


def prefixes(word):
    return [word[: t + 1] for t in range(len(word))]


def balanced(word, brackets="01"):
    return not depth(word, brackets) and all(depth(x, brackets) >= 0 for x in prefixes(word))


def counted(word, letters):
    return word == "".join(x * word.count("0") for x in letters)


def after_counted(prefix):
    last = int(prefix[-1])
    return last and last + (prefix.count(prefix[-1]) == prefix.count("0"))


def product(prefix):
    places = [0, 1, 2]
    for element in prefix:
        places = [ORDERS[int(element)][x] for x in places]
    return ORDERS.index(tuple(places))


def resets(word):
    before, after = word.split("2")
    return balanced(before + "1" * depth(before)) and balanced(after)


# Whether a word is in the language, and the target after a prefix.
DEFINITIONS = {
    "parity": (lambda w: set(w) <= {*"01"}, lambda x: x.count("1") % 2 == 0),
    "aa": (lambda w: re.fullmatch("(00)+", w), lambda x: len(x) % 2 == 0),
    "abab": (lambda w: re.fullmatch("(0101)+", w), lambda x: len(x) % 4 == 0),
    "anbn": (lambda w: counted(w, "01"), after_counted),
    "anbncn": (lambda w: counted(w, "012"), after_counted),
    "dyck1": (balanced, lambda x: depth(x) > 0),
    "shuffle2": (
        lambda w: balanced(w) and balanced(w, "23"),
        lambda x: (depth(x) > 0) + 2 * (depth(x, "23") > 0),
    ),
    "reset_dyck1": (resets, lambda x: depth(x.split("2")[-1]) > 0),
    "s3": (lambda w: set(w) <= {*"012345"}, product),
}


@pytest.mark.parametrize("language", languages.LANGUAGES)
@pytest.mark.parametrize(("shortest", "longest"), [(1, 13), (7, 12)])
def test_words_and_targets_follow_the_definition(language, shortest, longest):
    belongs, target = DEFINITIONS[language]
    words, period = drawn(language, shortest, longest), languages.LANGUAGES[language].period
    for word, targets in words:
        assert belongs(word), word
        assert targets == [target(x) for x in prefixes(word)], word
    lengths = {n for n in range(shortest, longest + 1) if n % period == 0}
    assert {len(word) for word, _ in words} == lengths


def test_balanced_words_are_equally_likely():
    counts = collections.Counter(word for word, _ in drawn("dyck1", 8, 8, 14_000))
    assert len(counts) == 14  # The fourth Catalan number.
    np.testing.assert_allclose(list(counts.values()), 1000, rtol=0.12)


def test_shuffled_brackets_may_cross():
    assert "0213" in dict(drawn("shuffle2", 4, 4))


def test_only_test_words_are_longer_than_training_words():
    config = load_config("formal/parity")
    valid, test = (smt.task_sequences(config, x).input_mask.sum(1) for x in ("valid", "test"))
    assert (valid.min(), valid.max(), test.min(), test.max()) == (1, 50, 51, 100)


def test_a_range_with_no_word_is_refused():
    config = load_config("formal/parity", {"task.language": "abab", "task.test_length": 51})
    with pytest.raises(InputError, match="abab has no word of 51 to 51"):
        smt.task_sequences(config, "valid")


def test_recall_asks_each_key_once_and_near_ones_most():
    batch = generator("mqar", length=24, symbols=6, pairs=3)(np.random.default_rng(0), 2000)
    for inputs, targets, _, asked in zip(*batch, strict=True):
        table = dict(inputs[:6].reshape(3, 2))
        assert len(table) == asked.sum() == 3
        assert 0 < min(table) <= max(table) < 6 <= min(table.values())
        assert dict(zip(inputs[asked], targets[asked], strict=True)) == table
        assert not inputs[6:][~asked[6:]].any()
    one = generator("mqar", length=10, symbols=6, pairs=1)(np.random.default_rng(0), 20_000)
    law = np.arange(1, 5) ** -0.99
    np.testing.assert_allclose(one.target_mask.mean(0)[2::2], law / law.sum(), atol=0.01)

"""Which classes train, validate and test. The published lists are Torchmeta's and Ravi's (MIT)."""

import hashlib
from collections.abc import Callable, Sequence

from srwm_smt.errors import InputError

Split = dict[str, list[str]]
"""The class names of "train", "valid" and "test"."""


def _names(**splits: str) -> Split:
    return {split: names.split() for split, names in splits.items()}


# Vinyals et al. (2016), by alphabet. The last four characters of Gurmukhi are test classes.
_OMNIGLOT = _names(
    train="""
        Alphabet_of_the_Magi Anglo-Saxon_Futhorc Arcadian Asomtavruli_(Georgian) Balinese
        Blackfoot_(Canadian_Aboriginal_Syllabics) Braille Burmese_(Myanmar) Cyrillic Futurama
        Grantha Greek Gujarati Inuktitut_(Canadian_Aboriginal_Syllabics) Japanese_(hiragana)
        Japanese_(katakana) Korean Latin Malay_(Jawi_-_Arabic) N_Ko
        Ojibwe_(Canadian_Aboriginal_Syllabics) Sanskrit Syriac_(Estrangelo) Tagalog Tifinagh Angelic
        Atemayar_Qelisayer Atlantean Aurek-Besh Avesta Ge_ez Glagolitic Gurmukhi
    """,
    valid="""
        Armenian Bengali Early_Aramaic Hebrew Mkhedruli_(Georgian)
    """,
    test="""
        Kannada Keble Malayalam Manipuri Mongolian Old_Church_Slavonic_(Cyrillic) Oriya Sylheti
        Syriac_(Serto) Tengwar Tibetan ULOG
    """,
)
_GURMUKHI_TEST = [f"Gurmukhi/character{number}" for number in range(42, 46)]

# Oreshkin et al. (2018), by CIFAR-100's superclass.
_FC100 = _names(
    train="""
        fish flowers food_containers fruit_and_vegetables household_electrical_devices
        household_furniture large_man-made_outdoor_things large_natural_outdoor_scenes reptiles
        trees vehicles_1 vehicles_2
    """,
    valid="""
        large_carnivores large_omnivores_and_herbivores non-insect_invertebrates small_mammals
    """,
    test="""
        aquatic_mammals insects medium_mammals people
    """,
)

# Ravi and Larochelle (2017), by WordNet id.
_MINIIMAGENET = _names(
    train="""
        n01532829 n01558993 n01704323 n01749939 n01770081 n01843383 n01910747 n02074367 n02089867
        n02091831 n02101006 n02105505 n02108089 n02108551 n02108915 n02111277 n02113712 n02120079
        n02165456 n02457408 n02606052 n02687172 n02747177 n02795169 n02823428 n02966193 n03017168
        n03047690 n03062245 n03207743 n03220513 n03337140 n03347037 n03400231 n03476684 n03527444
        n03676483 n03838899 n03854065 n03888605 n03908618 n03924679 n03998194 n04067472 n04243546
        n04251144 n04258138 n04275548 n04296562 n04389033 n04435653 n04443257 n04509417 n04515003
        n04596742 n04604644 n04612504 n06794110 n07584110 n07697537 n07747607 n09246464 n13054560
        n13133613
    """,
    valid="""
        n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370
        n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479
    """,
    test="""
        n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484
        n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357
        n04522168 n07613480
    """,
)


def _by_group(groups: Split, total: int, title: str) -> Callable[[Sequence[str], str], Split]:
    """Splits names such as "group/class" as their groups are split."""

    def split(names: Sequence[str], where: str) -> Split:
        home = {group: split for split, members in groups.items() for group in members}
        found = {name.partition("/")[0] for name in names}
        if missing := sorted(home.keys() - found):
            raise InputError(f"{where} is not all of {title}: it lacks {missing[0]}.")
        if extra := sorted(found - home.keys()):
            raise InputError(f"{where} is not {title}: it holds {extra[0]}.")
        if len(names) != total:
            raise InputError(f"{where} has {len(names)} classes, and {title} has {total}.")
        of = {n: "test" if n in _GURMUKHI_TEST else home[n.partition("/")[0]] for n in names}
        return {split: sorted(name for name in names if of[name] == split) for split in groups}

    return split


omniglot = _by_group(_OMNIGLOT, 1623, "Omniglot")
fc100 = _by_group(_FC100, 100, "CIFAR-100")
miniimagenet = _by_group(_MINIIMAGENET, 100, "Mini-ImageNet")


def by_hash(names: Sequence[str], valid: int, test: int) -> Split:
    """Holds out `valid` and `test` classes, chosen by a hash of their names, not by a seed."""
    order = sorted(names, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    parts = {"train": order[test + valid :], "valid": order[test:][:valid], "test": order[:test]}
    return {split: sorted(part) for split, part in parts.items()}

import codecs
import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from srwm_smt import InputError
from srwm_smt.data import folders, text_files
from srwm_smt.data.sequences import Window
from srwm_smt.data.text_files import SEPARATOR, read_tokens
from srwm_smt.tasks import fields_of
from tests.helpers import write_files
from tests.tasks.helpers import built, splits

TEXT = "Café, “she” said.\n\nThe end.\n<|endoftext|>\nA second story.\n<|endoftext|>\n"
TOKENS = b"\xff" + "Café, “she” said.\n\nThe end.".encode() + b"\xffA second story."
SAVED_AS = {
    "clean": TEXT.encode(),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 with no mark": TEXT.encode("utf-16-le"),
    "decomposed accents": TEXT.replace("\xe9", "e\u0301").encode(),
    "utf-32": TEXT.encode("utf-32"),
    "no last marker": TEXT.removesuffix("\n<|endoftext|>\n").encode(),
    "spare markers and lines": f"\n<|endoftext|> \n{TEXT}\n\n<|endoftext|>".encode(),
}


def saved(folder, content, name="text.txt"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize("block", [4, 5, 1 << 20])
@pytest.mark.parametrize("form", SAVED_AS)
def test_every_saved_form_gives_the_same_tokens(tmp_path, monkeypatch, form, block):
    monkeypatch.setattr(text_files, "_BLOCK_SIZE", block)
    assert read_tokens(saved(tmp_path, SAVED_AS[form])).tobytes() == TOKENS


BOOKS = {
    "russian": "Жил-был старик со своею старухой у самого синего моря. Они жили в ветхой "
    "землянке ровно тридцать лет и три года. Старик ловил неводом рыбу, старуха "
    "пряла свою пряжу.\n",
    "simplified": "从前有一座山，山里有一座庙，庙里有一个老和尚。他每天给小和尚"
    "讲故事，讲的是这个国家很久以前发生的事情。\n",
    "traditional": "從前有一座山，山裡有一座廟，廟裡有一個老和尚。他每天給小和尚"
    "講故事，講的是這個國家很久以前發生的事情。\n",
    "japanese": "昔々、ある所におじいさんとおばあさんが住んでいました。おじい"
    "さんは山へ柴刈りに、おばあさんは川へ洗濯に行きました。\n",
    "french": "Il était une fois, près de la forêt, une fillette que sa grand-mère aimait "
    "beaucoup. « Où vas-tu ? » lui demanda le loup, d’un cœur léger.\n",
}

LEGACY = {
    "russian": ["cp1251", "koi8-r", "cp866"],
    "simplified": ["gb18030"],
    "traditional": ["big5"],
    "japanese": ["shift_jis", "euc_jp", "iso2022_jp"],
    "french": ["cp1252", "mac_roman"],
}
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
PREFACE = "This book is for the use of anyone anywhere.\n"


@pytest.mark.parametrize("preface", [0, 1000])
@pytest.mark.parametrize(
    ("language", "encoding"), [(x, y) for x in BOOKS for y in LEGACY[x] + UNICODE]
)
def test_a_book_reads_the_same_in_each_encoding(tmp_path, language, encoding, preface):
    book = PREFACE * preface + BOOKS[language] * 200
    path = saved(tmp_path, book.encode(encoding))
    assert read_tokens(path).tobytes() == b"\xff" + book.strip().encode()


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_first_accent_after_megabytes_of_ascii_is_read(tmp_path, encoding):
    book = PREFACE * 100_000 + "At the café, she said nothing.\n" + PREFACE * 1000 + "“Naïve.”"
    assert read_tokens(saved(tmp_path, book.encode(encoding))).tobytes()[1:] == book.encode()


def test_the_encoding_is_printed_and_can_be_overridden(tmp_path, capsys):
    path = saved(tmp_path, TEXT.encode("cp1252"))
    for _ in range(2):  # Also from the cache.
        assert read_tokens(path).tobytes() == TOKENS
        assert capsys.readouterr().err == f"Reading {path} as cp1252.\n"
    assert text_files.decode(read_tokens(path, "cp1251")[1:]).startswith("Cafй")
    assert "as cp1251" in capsys.readouterr().err
    path = saved(tmp_path, "昔々".encode("shift_jis"))
    assert read_tokens(path, "shift_jis").tobytes() == b"\xff" + "昔々".encode()


def test_tokens_that_the_first_release_cached_are_not_served(tmp_path):
    path = saved(tmp_path, BOOKS["russian"].encode("cp1251"))
    folders.cached([path], "text-1-", lambda out: out.write_bytes(b"\xffnonsense"))
    assert read_tokens(path).tobytes()[1:] == BOOKS["russian"].strip().encode()


def test_the_training_and_test_files_have_an_encoding_each(tmp_path):
    book = BOOKS["russian"] * 9
    train, test = (
        saved(tmp_path, (book * n).encode(x), x) for n, x in ((3, "cp1251"), (1, "koi8-r"))
    )
    assert bytes(splits("text", train, test)["test"].targets) == book.strip().encode()
    task = {"name": "text", "path": str(train), "test_path": str(test), "encoding": ""}
    assert fields_of(task).encodings() == {str(train): "cp1251", str(test): "koi8-r"}
    task |= {"dataset": "tfds:x", "encoding": "cp866"}
    assert fields_of(task).encodings() == {str(test): "cp866"}


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"", "", "holds no text"),
        (b" \n<|endoftext|>\n", "", "holds no text"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "", "cannot be read .* cut short"),
        ("café “".encode()[:-1], "", "is not utf-8 text: unexpected end of data"),
        (b"a long enough line\0 of text " * 9, "", "holds a NUL character"),
        (bytes(range(256)) * 9, "", r"is not text.*task\.encoding"),
        (BOOKS["french"].encode() * 99 + b"\xe9 ", "", "is not utf-8 text"),
        (b"caf\xe9", "utf-8", "is not utf-8 text"),
        (b"text", "utf-9", "Unknown text encoding 'utf-9'"),
    ],
    ids=range(9),
)
def test_unusable_files_are_named(tmp_path, content, encoding, message):
    with pytest.raises(InputError, match=message):
        read_tokens(saved(tmp_path, content), encoding)


def test_a_folder_with_other_files_gets_a_pattern_that_works(tmp_path):
    files = {"a.py": b"import b", "c/b.py": b"x = 1", "__pycache__/b.pyc": bytes(range(256))}
    with pytest.raises(InputError, match=r"b\.pyc.*\*\*/\*\.py") as refusal:
        read_tokens(write_files(tmp_path, files))
    assert "encoding" not in str(refusal.value).replace(str(tmp_path), "")
    pattern = Path(str(refusal.value).split("'")[-2])
    assert read_tokens(pattern).tobytes() == b"\xffimport b\xffx = 1"


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match=r"none\.txt does not exist"):
        read_tokens(tmp_path / "none.txt")
    with pytest.raises(InputError, match="holds no files"):
        read_tokens(tmp_path)


def test_a_changed_file_is_read_anew_and_nothing_is_written_beside_it(tmp_path):
    assert read_tokens(saved(tmp_path, b"one")).tobytes() == b"\xffone"
    assert read_tokens(saved(tmp_path, b"other")).tobytes() == b"\xffother"
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_the_data_folder_is_the_flag_then_the_variable_then_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("SRWM_SMT_DATA_DIR", str(tmp_path / "variable"))
    assert folders.data_dir(tmp_path / "flag") == tmp_path / "flag"
    assert folders.data_dir() == tmp_path / "variable"
    monkeypatch.delenv("SRWM_SMT_DATA_DIR")
    assert folders.data_dir() == tmp_path / "srwm_smt"


def test_a_prompt_is_tokenised_as_a_file_is():
    prompt = "Café, “she” said.\r\n\r\nThe end.\n<|endoftext|>\nA second story."
    tokens = text_files.encode(prompt)
    assert bytes(tokens.tolist()) == TOKENS
    assert text_files.decode(tokens[1:]) == prompt.replace("\r", "")
    assert text_files.encode("Once ").tolist() == [SEPARATOR, *b"Once "]
    assert text_files.encode("e\u0301").tolist() == [SEPARATOR, *"\xe9".encode()]


@pytest.fixture
def numbered(tmp_path):
    documents = [f"story {i} " + "ab" * (i % 23) + "." for i in range(300)]
    path = saved(tmp_path, "\n<|endoftext|>\n".join(documents).encode())
    return built({"name": "text", "path": str(path), "length": 16}).source


def test_the_splits_divide_the_file_between_documents(numbered, tmp_path):
    train, valid, test = (part.inputs for part in numbered.parts.values())
    whole = read_tokens(tmp_path / "text.txt")[:-1]
    assert np.concatenate([train, valid, test]).tobytes() == whole.tobytes()
    assert valid[0] == test[0] == SEPARATOR
    assert 0.025 < len(test) / len(train) < 0.06


def test_held_out_pieces_score_every_byte_once(numbered):
    pieces = numbered.held_out("test", 0)
    stream = numbered.parts["test"]
    np.testing.assert_array_equal(pieces.targets[pieces.target_mask], stream.targets)
    np.testing.assert_array_equal(pieces.inputs[pieces.input_mask], stream.inputs)
    assert not (pieces.inputs == SEPARATOR)[:, 1:][pieces.input_mask[:, 1:]].any()
    assert len(numbered.held_out("test", 5).inputs) == 5


def test_windows_come_from_training_text_and_starts_have_no_context(numbered):
    at_start = np.arange(400) % 2 == 0
    batch = numbered.windows(np.random.default_rng(0), at_start, Window(4, 12, 1))
    assert not batch.input_mask[at_start, :4].any()
    assert batch.input_mask[~at_start].mean() > 0.99
    assert 0.4 < (batch.inputs[at_start, 4] == SEPARATOR).mean() < 0.65
    train = numbered.parts["train"].inputs.tobytes() + b"\xff"
    for inputs, targets, mask, _ in zip(*batch, strict=True):
        assert bytes([inputs[mask][0], *targets[mask]]) in train


def test_a_test_file_stands_in_for_the_publishers(tmp_path):
    (tmp_path / "tinystories").mkdir()
    (tmp_path / "tinystories" / "TinyStories-train.txt").write_text("a" * 1000)
    (tmp_path / "own.txt").write_text("b" * 50)
    test = splits("text", "", tmp_path / "own.txt", tmp_path)["test"]
    assert bytes(test.targets) == b"b" * 50
    with pytest.raises(InputError, match=r"TinyStories-valid\.txt does not exist"):
        splits("text", data_dir=tmp_path)


def test_a_tiny_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds 5 bytes of text"):
        splits("text", saved(tmp_path, b"hello"))


def test_memory_does_not_grow_with_the_file(tmp_path):
    def peak(megabytes):
        path = saved(tmp_path, (b"word " * 2000 + b"<|endoftext|>") * 100 * megabytes)
        files = {"path": str(path), "test_path": str(saved(tmp_path, b"other words", "test"))}
        source = built({"name": "text", "length": 64} | files).source
        tracemalloc.start()
        source.held_out("test", 8)
        source.windows(np.random.default_rng(0), np.ones(8, bool), Window(4, 4, 1))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(40) < 1.1 * peak(4)


def test_tinystories_keeps_every_story_and_its_byte_frequencies(tinystories):
    train, _, test = (x.inputs for x in splits("text", data_dir=tinystories.parent).values())
    markers = (tinystories / "TinyStories-valid.txt").read_bytes().count(b"<|endoftext|>")
    assert 0 <= (test == SEPARATOR).sum() - markers <= 1
    counts = np.bincount(train[:3_000_000], minlength=256) + 1
    assert -np.log(counts / counts.sum())[test].mean() == pytest.approx(3.09, abs=0.05)


def test_shakespeare_tests_on_its_last_tenth_and_trains_on_what_precedes_it(tmp_path):
    content = bytes(np.random.default_rng(0).integers(65, 91, 1005, np.uint8))
    write_files(tmp_path, {"tinyshakespeare/input.txt": content})
    parts = {
        k: bytes(x.targets)
        for k, x in splits("text", dataset="shakespeare", data_dir=tmp_path).items()
    }
    assert parts == {"valid": content[:30], "train": content[30:904], "test": content[904:]}

import io
import sys

import numpy as np
import pytest
import tensorflow_datasets
from PIL import Image

from srwm_smt import InputError, prepare_data
from srwm_smt.data import image_sets, text_files, tfds
from tests.helpers import encoded, pattern
from tests.tasks.helpers import splits


def ink(label, instance):
    return pattern(label, instance)[..., 0] > 128


class InkBlots(tensorflow_datasets.core.GeneratorBasedBuilder):
    """One-bit PNGs, as Omniglot's are. Defining the class registers it as "ink_blots"."""

    VERSION = tensorflow_datasets.core.Version("1.0.0")

    def _info(self):
        kinds = tensorflow_datasets.features
        features = {"scan": kinds.Image(shape=(16, 16, 3)), "kind": kinds.ClassLabel(names="ab")}
        return self.dataset_info_from_configs(features=kinds.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0), "test": self._generate_examples(1)}

    def _generate_examples(self, instance):
        for label in (0, 1, -1):
            content = encoded(Image.fromarray(ink(abs(label), instance)))
            yield str(label), {"scan": io.BytesIO(content), "kind": label}


class Fables(tensorflow_datasets.core.GeneratorBasedBuilder):
    VERSION = tensorflow_datasets.core.Version("1.0.0")

    def _info(self):
        kinds = tensorflow_datasets.features
        features = kinds.FeaturesDict({"title": kinds.Text(), "story": kinds.Text()})
        return self.dataset_info_from_configs(features=features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(40), "validation": self._generate_examples(1)}

    def _generate_examples(self, count):
        for i in range(count):
            yield i, {"title": str(i), "story": "\ufeffA café.\r\nThe end.\n"}


@pytest.fixture
def data_dir(tmp_path, monkeypatch):
    monkeypatch.delenv("TFDS_DATA_DIR", raising=False)
    return tmp_path


def test_a_set_is_prepared_and_read_without_tensorflow(data_dir, capsys):
    assert prepare_data("tfds:ink_blots", data_dir=data_dir) == tfds.home(data_dir)
    assert "4 images of 2 classes" in capsys.readouterr().out
    found, rows = image_sets.decode(tfds.reader("tfds:ink_blots", tfds.home(data_dir)), 16, 1)
    assert (found[rows["1 b"], ..., 0] == 255 * np.array([ink(1, 1), ink(1, 0)])).all()
    assert "tensorflow" not in sys.modules

    shard = next(data_dir.rglob("*train.array_record*"))
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(InputError, match=r"ink_blots/1\.0\.0 cannot be read"):
        prepare_data("tfds:ink_blots", data_dir=data_dir)


def test_a_text_set_keeps_its_own_splits_and_gives_a_files_tokens(data_dir, capsys):
    prepare_data("tfds:fables", data_dir=data_dir)
    assert "text under" in capsys.readouterr().out
    parts = splits("text", dataset="tfds:fables", feature="story", data_dir=data_dir)
    story = text_files.encode("A café.\nThe end.")
    np.testing.assert_array_equal(parts["valid"].targets, story[1:])
    rest = np.concatenate([parts["train"].inputs, parts["test"].inputs])
    np.testing.assert_array_equal(rest, np.tile(story, 40)[:-1])
    with pytest.raises(InputError, match=r"task\.feature must be one of .*'story'"):
        splits("text", dataset="tfds:fables", data_dir=data_dir)


def test_a_set_that_is_not_there_names_the_command(data_dir):
    with pytest.raises(InputError, match="`srwm-smt data tfds:mnist` prepares it"):
        tfds.reader("tfds:mnist", data_dir)


def test_omniglot_and_cifar100_are_named_as_their_published_splits_expect():
    label = tensorflow_datasets.features.ClassLabel
    features = {"alphabet": label(names=["Greek"]), "coarse_label": label(names=["trees"])}
    features["label"] = label(names=["oak_tree"])
    example = {"alphabet": 0, "alphabet_char_id": 0, "coarse_label": 0, "label": 0}
    assert tfds._class_name("omniglot", features, example, "label") == "Greek/character01"
    assert tfds._class_name("cifar100", features, example, "label") == "trees/oak_tree"

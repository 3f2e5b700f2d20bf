"""Few-shot learning on a user's features, and on a backbone's."""

import json

import duckdb
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import srwm_smt
from srwm_smt import InputError, load_config
from srwm_smt.data import feature_tables, image_sets, published
from srwm_smt.fewshot import backbone
from srwm_smt.fewshot.experiment import FewShotExperiment
from srwm_smt.runs import methods, own_data
from tests.helpers import normal, pattern, pattern_files, write_files

FEATURES = (normal(0, 30, 1, 16) + 0.4 * normal(1, 30, 8, 16)).round(3)
ROWS = [(f"{c:02}", FEATURES[c, i].tolist()) for i in range(8) for c in range(30)]


def section(path):
    return load_config("fewshot/features", {"data.path": path}).data


def saved(folder, name):
    labels, vectors = zip(*ROWS, strict=True)
    if name == "a.npy":
        np.save(folder / name, FEATURES)
    elif name == "a.npz":
        np.savez(folder / name, features=vectors, labels=labels)
    elif name == "wide.csv":
        rows = [["id", *range(16), "label"], *([i, *x, y] for i, (y, x) in enumerate(ROWS))]
        (folder / name).write_text("\n".join(",".join(map(str, row)) for row in rows))
    elif name == "a.jsonl":
        (folder / name).write_text("\n".join(json.dumps({"label": y, "v": x}) for y, x in ROWS))
    else:
        query = f"COPY (SELECT unnest(?) AS label, unnest(?) AS v) TO '{folder / name}'"
        duckdb.execute(query, [list(labels), list(vectors)])
    return folder / name


@pytest.mark.parametrize(
    "name", ["a.npy", "a.npz", "wide.csv", "lists.csv", "a.jsonl", "a.parquet"]
)
def test_each_form_gives_the_same_classes(name, tmp_path):
    features, rows = feature_tables.read(section(saved(tmp_path, name)))
    np.testing.assert_array_equal([features[x] for x in rows.values()], FEATURES)
    assert name == "a.npy" or list(rows)[:2] == ["00", "01"]


def test_faulty_features_are_refused_for_what_they_are(tmp_path):
    np.save(tmp_path / "flat.npy", FEATURES[0])
    with pytest.raises(InputError, match=r"\[8, 16\], and no classes"):
        methods.resolve(load_config("fewshot/omniglot", {"data.path": tmp_path / "flat.npy"}))
    (tmp_path / "gap.csv").write_text("label,x,y\na,1,2\nb,,3\nc,4,5")
    with pytest.raises(InputError, match="line 3 does not have 2 finite features"):
        feature_tables.read(section(tmp_path / "gap.csv"))


def test_what_is_no_measurement_is_no_feature(tmp_path):
    frame = pd.DataFrame(FEATURES.reshape(-1, 16)).assign(label=np.arange(240) // 8)
    frame[3] = 0.0  # A dead unit, which `classify` will be given too.
    frame = frame.assign(target=frame["label"] * 3 % 31, row=np.arange(240)[::-1], version=2)
    frame = frame.assign(photo_id=np.arange(240) * 7, year=2000 + np.arange(240) % 9)
    frame[16] = frame["label"]
    with pytest.warns(UserWarning, match=r"Left out .*'target'"):
        config, _ = own_data.complete(load_config("fewshot/features"), frame, {})
    assert config.data.columns == tuple(map(str, range(16)))
    assert config.vision.features == 16


def examples(classes):
    return FEATURES[classes].reshape(-1, 16), np.repeat(classes, 8)


def classes_of(data, tmp_path, kept=None, **fields):
    config, given = own_data.complete(load_config("fewshot/features:smoke", fields), data, {})
    experiment = methods.experiment(config, tmp_path, given, kept)
    found = {k: {x.split("/")[-1] for x in sets[0].classes} for k, sets in experiment.sets.items()}
    return found, experiment.kept


def test_no_class_is_in_two_splits(tmp_path):
    found, kept = classes_of(examples(np.arange(30)), tmp_path)
    assert sorted(map(len, found.values())) == [6, 6, 18]
    assert len(set.union(*found.values())) == 30
    with pytest.warns(UserWarning, match="have the same examples as an earlier split's"):
        later, _ = classes_of(examples(np.arange(30)), tmp_path, kept, **{"data.valid_classes": 9})
    assert not (later["valid"] | later["test"]) & found["train"]
    with pytest.raises(InputError, match="the same label, '0', in train and in test"):
        classes_of({"train": examples(np.arange(20)), "test": examples(np.arange(5))}, tmp_path)
    renamed = examples(np.arange(20))[0], 100 + examples(np.arange(20))[1]
    with pytest.raises(InputError, match="the same examples"):
        classes_of({"train": examples(np.arange(20)), "test": renamed}, tmp_path)


def test_images_from_python_keep_their_classes_and_splits(tmp_path):
    def batches(classes):
        return (([pattern(c, i) for c in classes], classes) for i in range(6))

    given = [batches(range(first, first + 5)) for first in (0, 5, 10)]
    config, data = own_data.complete(load_config("fewshot/miniimagenet:smoke"), given, {})
    (test,) = FewShotExperiment(config, tmp_path, data).sets["test"]
    np.testing.assert_array_equal(test[np.arange(6)], [pattern(10, i) for i in range(6)])


@pytest.mark.slow
def test_a_run_on_features_reports_the_lookups_and_classifies_vectors(tmp_path):
    def source(classes):
        return 50 + FEATURES[classes].reshape(-1, 16), np.repeat(classes, 8)

    data = [source(np.arange(first, first + 10)) for first in (0, 10, 20)]
    run = srwm_smt.train("fewshot/features:smoke", tmp_path, data=data)
    np.testing.assert_allclose(run.model.vision.mean[...], data[0][0].mean(0), rtol=1e-5)
    for name in ("mean", "neighbor"):
        assert run.results[f"test/nearest_{name}_accuracy"] > 0.95
        assert f"test/nearest_{name}_accuracy" in (tmp_path / "report.html").read_text("utf-8")
    examples = {"a": FEATURES[0], "b": FEATURES[1]}
    assert run.classify(examples, FEATURES[2]).probabilities.shape == (8, 2)
    with pytest.raises(InputError, match=r"\[examples, 16\]; got \[16\]"):
        run.classify(examples, FEATURES[2, 0])
    with pytest.raises(InputError, match="NaN"):
        run.step(np.full((1, 16), np.nan), [0])


def small_backbone(folder):
    """A DINOv2 of one layer and width 8, with random weights."""
    maps = [f"attention.attention.{x}" for x in ("query", "key", "value")]
    maps += ["attention.output.dense", "mlp.fc1", "mlp.fc2"]
    weights = {f"encoder.layer.0.{x}": (8, 8) for x in maps}
    weights |= dict.fromkeys(["encoder.layer.0.norm1", "encoder.layer.0.norm2", "layernorm"], (8,))
    weights["embeddings.patch_embeddings.projection"] = 8, 3, 8, 8
    shapes = {f"{x}.weight": shape for x, shape in weights.items()}
    shapes |= {f"{x}.bias": (8,) for x in weights}
    shapes |= {f"encoder.layer.0.layer_scale{i}.lambda1": (8,) for i in (1, 2)}
    shapes |= {"embeddings.cls_token": (1, 1, 8), "embeddings.position_embeddings": (1, 5, 8)}
    sizes = {"model_type": "dinov2", "hidden_size": 8, "patch_size": 8, "num_attention_heads": 2}
    arrays = {name: normal(i, *shape) for i, (name, shape) in enumerate(shapes.items())}
    files = {"config.json": json.dumps(sizes).encode()}
    return write_files(folder, files | {"model.safetensors": safetensors.numpy.save(arrays)})


def test_a_backbones_features_stand_for_a_folders_images_and_are_cached(tmp_path, monkeypatch):
    model = str(small_backbone(tmp_path / "model"))
    fields = {"data.path": write_files(tmp_path / "all", pattern_files(15, 6)), "data.invert": True}
    fields |= {"vision.backbone": model, "images.size": 16}
    config = methods.resolve(load_config("fewshot/backbone:smoke", fields))
    (test,) = FewShotExperiment(config, tmp_path).sets["test"]
    images = np.stack([pattern(int(name[1:]), i) for name in test.classes for i in range(6)])
    expected = backbone.features(model, 255 - images)
    assert np.ptp(expected, axis=0).max() > 0.1
    monkeypatch.delattr(backbone, "_features")
    (test,) = FewShotExperiment(config, tmp_path).sets["test"]
    np.testing.assert_allclose(test[np.arange(30)], expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.learning
@pytest.mark.usefixtures("optimized")
def test_the_core_learns_new_classes_of_a_table(tmp_path):
    own = {"data.path": saved(tmp_path, "a.parquet"), "train.steps": 400, "eval.test_episodes": 500}
    run = srwm_smt.train("fewshot/features", tmp_path / "run", own | {"eval.valid_episodes": 200})
    assert run.results["test/accuracy"] > 0.8
    fresh = normal(2, 2, 1, 16) + 0.4 * normal(3, 2, 6, 16)
    assert run.classify({"a": fresh[0, :5], "b": fresh[1, :5]}, fresh[:, 5]).labels == ["a", "b"]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_the_backbone_tells_photographs_apart(real_data):
    reader = published.reader("miniimagenet", real_data("miniimagenet"))
    pixels, rows = image_sets.decode(reader, 112, 3)
    chosen = np.array([x[:8] for x in list(rows.values())[:5]]).ravel()
    features = backbone.features("facebook/dinov2-small", pixels[chosen]).reshape(5, 8, -1)
    means = features[:, :5].mean(1)
    guesses = (features[:, 5:] @ (means.T / np.linalg.norm(means, axis=1))).argmax(-1)
    assert (guesses == np.arange(5)[:, None]).mean() > 0.8

import copy

import numpy as np
import pytest

from srwm_smt import InputError, config, load_config
from srwm_smt.fewshot import experiment as fewshot
from srwm_smt.rl import experiment as rl
from srwm_smt.runs import methods
from srwm_smt.smt import experiment as smt


@pytest.mark.parametrize("variant", config.VARIANTS)
@pytest.mark.parametrize("name", config.bundled())
def test_every_bundled_config_passes_its_checks(name, variant, tmp_path):
    own = {"smt/tokens": np.arange(9), "smt/vectors": np.ones((3, 2, 1))}
    if name in own:
        np.save(tmp_path / "own.npy", own[name])
    changes = {"task.path": tmp_path / "own.npy"} if name in own else {}
    resolved = methods.resolve(load_config(f"{name}:{variant}", changes))
    assert resolved.experiment == name.partition("/")[0]
    assert (resolved.get("method") == "bptt") == name.endswith("_bptt")


@pytest.mark.parametrize("variant", config.VARIANTS)
@pytest.mark.parametrize("name", ["smt/needle", "smt/tinystories"])
def test_a_baseline_has_the_same_model_and_task(name, variant):
    ours, baseline = (load_config(f"{name}{suffix}:{variant}") for suffix in ("", "_bptt"))
    for section in ("model", "task", "eval"):
        assert ours[section].to_dict() == baseline[section].to_dict()


@pytest.mark.parametrize("name", ["needle", "copy", "stack", "keys_values", "modular", "parity"])
def test_bptt_sees_as_many_sequences_as_smt_and_dmt(name):
    found = load_config(f"smt/{name}")
    smt, dmt, bptt = (x.steps * x.batch_size for x in (found.smt, found.dmt, found.bptt))
    assert bptt == smt + dmt


def test_the_default_variant_is_cpu():
    assert load_config("smt/needle").to_dict() == load_config("smt/needle:cpu").to_dict()


def test_text_is_parsed_as_the_fields_type():
    given = {"seed": "3", "smt.learning_rate": "1e-4", "smt.detach": "True", "dmt.clip_norm": 2}
    loaded = load_config("smt/needle", given)
    assert [loaded[name] for name in given] == [3, 1e-4, True, 2.0]


def test_sizes_follow_the_length_unless_set():
    loaded = load_config("smt/needle", {"smt.future": 5, "task.length": 16})
    assert (loaded.model.context, loaded.dmt.rollout, loaded.smt.future) == (16, 17, 5)
    assert load_config("smt/needle", {"smt.future": 5}).task.length == 32


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("smt/neddle", {}, "Unknown config 'smt/neddle'. Did you mean 'smt/needle'"),
        ("needle", {}, "Did you mean 'smt/needle'"),
        ("smt/needle:smok", {}, "Did you mean 'smoke'"),
        ("mine.py:cpu", {}, "mine.py does not exist"),
        ("smt/needle", {"sead": 1}, "Did you mean 'seed'"),
        ("smt/needle", {"smt.learning_rat": 1}, "Did you mean 'smt.learning_rate'"),
        ("smt/needle", {"modle.width": 1}, "Did you mean 'model.width'"),
        ("smt/needle", {"steps": 1}, "'dmt.steps' or 'pretrain.steps' or 'smt.steps'"),
        ("smt/needle", {"smt.steps": "many"}, "smt.steps must be a whole number, got 'many'"),
        ("smt/needle", {"smt.steps": 1.5}, "smt.steps must be a whole number"),
        ("smt/needle", {"smt.steps": True}, "smt.steps must be a whole number"),
        ("smt/needle", {"smt.steps": -1}, "smt.steps must be greater than or equal to 0, got -1"),
        ("smt/needle", {"dmt.learning_rate": "nan"}, "dmt.learning_rate must be a finite number"),
        (
            "smt/needle",
            {"smt.start_share": 2},
            "must be less than or equal to 1, got 2",
        ),
        ("smt/needle", {"smt.schedule": "cosin"}, "Did you mean 'cosine'"),
        ("smt/needle", {"dtype": "bfloat"}, "Did you mean 'bfloat16'"),
        ("smt/needle", {"model.head_size": 6}, "multiple of 4"),
        ("smt/needle", {"core.width": -1}, "core.width"),
        ("smt/needle", {"pretrain.future": 0}, "pretrain.future"),
    ],
)
def test_mistakes_are_named(name, overrides, message):
    with pytest.raises(InputError, match=message):
        methods.resolve(load_config(name, overrides))


@pytest.mark.parametrize(
    "name", ["smt/needle_srwm", "smt/keys_values", "fewshot/delayed", "rl/procgen_easy"]
)
def test_every_field_refuses_an_absurd_value_before_a_model_is_built(name, tmp_path, monkeypatch):
    def build(*arguments):
        raise RuntimeError("passed")

    for module, maker in ((smt, "build_model"), (fewshot, "Classifier"), (rl, "Agent")):
        monkeypatch.setattr(module, maker, build)
    absurd = {int: [-1], float: [-1.0, float("nan"), float("inf")], bool: ["x"], str: ["x"]}
    absurd[tuple] = ["x", "train,train", 3]
    base, passed = methods.resolve(load_config(name)), []
    for field, value in config.flatten(base).items():
        for bad in [] if field.endswith(("path", "_from", "data.name")) else absurd[type(value)]:
            try:
                changed = config.override(copy.deepcopy(base), {field: bad})
                methods.experiment(methods.resolve(changed), tmp_path)
            except InputError:
                continue
            except RuntimeError:
                passed.append((field, bad))
    assert not passed


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "does not define get_config"),
        ("def get_config(): return {}", "returned dict, not a ConfigDict"),
    ],
)
def test_a_file_that_is_not_a_config_is_named(tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "mine.py")


def test_a_field_misspelt_in_a_config_file_is_caught():
    given = load_config("smt/needle").unlock()
    given.smt.lerning_rate = 0.1
    with pytest.raises(InputError, match=r"Did you mean 'smt\.learning_rate'"):
        methods.resolve(given)

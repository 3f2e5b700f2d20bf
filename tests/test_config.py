import functools

import numpy as np
import pytest

from srwm_smt import InputError, config, load_config, train
from srwm_smt.fewshot import experiment as fewshot
from srwm_smt.migrations import REPLACED_CONFIGS
from srwm_smt.nn.cores import CORES
from srwm_smt.rl import experiment as rl
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs import methods, resuming
from srwm_smt.runs.preparing import prepare
from srwm_smt.smt import Sequences, recipes, register_task, token_task
from srwm_smt.smt import experiment as smt
from tests.helpers import own_files

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("variant", config.VARIANTS)
@pytest.mark.parametrize("name", config.bundled())
def test_every_bundled_config_passes_its_checks(name, variant, tmp_path):
    resolved = methods.resolve(load_config(f"{name}:{variant}", own_files(name, tmp_path)))
    folder = name.partition("/")[0]
    assert resolved.experiment == folder.replace("formal", "smt")
    assert (resolved.get("method") == "bptt") == (folder == "formal")


def test_each_removed_config_is_gone_and_its_replacement_is_not():
    assert not REPLACED_CONFIGS.keys() & config.bundled()
    assert {name for name, _ in REPLACED_CONFIGS.values()} <= config.bundled().keys()


OWN = token_task(lambda rng, count: Sequences(*np.ones((4, count, 8), int)), 2)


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
        ("smt/needle_bptt:smoke", {}, "has been removed. Use smt/needle with method=bptt"),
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
    "name",
    [
        "smt/needle_srwm",
        *(slow(name) for name in ("smt/keys_values", "fewshot/delayed", "rl/procgen_easy")),
    ],
)
def test_every_field_refuses_an_absurd_value_before_a_model_is_built(
    name, tmp_path, monkeypatch, request
):
    def build(*arguments):
        raise RuntimeError("passed")

    if name == "rl/procgen_easy":
        request.getfixturevalue("envpool")
    for module, maker in ((smt, "build_model"), (fewshot, "Classifier"), (rl, "Agent")):
        monkeypatch.setattr(module, maker, build)
    absurd = {int: [-1], float: [-1.0, float("nan"), float("inf")], bool: ["x"], str: ["x"]}
    absurd[tuple] = absurd[list] = ["x", "train,train", 3]
    base, passed = methods.resolve(load_config(name)), []
    for field, value in config.flatten(base).items():
        names_data = field.endswith(("path", "_from", "data.name", ".label", ".backbone"))
        names_data |= field.endswith(("data.encoding", "data.columns"))  # Checked with the table.
        for bad in [] if names_data else absurd[type(value)]:
            try:
                changed = config.copied(base, {field: bad})
                methods.experiment(methods.resolve(changed), tmp_path)
            except InputError:
                continue
            except RuntimeError:
                passed.append((field, bad))
    assert passed == [("core.gate_mean", -1.0)]  # Which is the authors' value.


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


def test_a_whole_number_may_be_written_with_an_exponent():
    loaded = load_config("smt/needle", {"smt.steps": "1e5", "dmt.steps": 2.5e3})
    loaded.pretrain.steps, loaded.task.length = 1e2, 1.6e1
    found = [methods.resolve(loaded)[f"{x}.steps"] for x in ("smt", "dmt", "pretrain", "bptt")]
    assert repr([*found, loaded.model.context]) == "[100000, 2500, 100, 15000, 16]"
    for text in ("1e-1", "1e999", "1.2.3e1"):
        with pytest.raises(InputError, match="must be a whole number"):
            load_config("smt/needle", {"smt.steps": text})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("fewshot/omniglot", {"core": {"raduis": 2.0}}, "Did you mean 'core.radius'"),
        ("rl/recall", {"core": {"name": "deltanet", "radius": 2.0}}, "Leave it at 16.0"),
        ("smt/needle", {"core": {"gates": 1}}, "The core 'memory' does not use core.gates"),
        ("smt/needle_srwm", {"model": {"updater": "gru"}}, "'srwm' does not use model.updater"),
        ("smt/text", {"task": {"encodign": "gbk"}}, "Did you mean 'task.encoding'"),
        ("smt/needle", {"task": {"depth": 3}}, "The task 'needle' does not use task.depth"),
        ("own", {"task": {"dealy": 3}}, "Did you mean 'task.delay'"),
    ],
)
def test_a_field_with_no_effect_is_refused_in_a_new_run_alone(tmp_path, name, changes, message):
    register_task("own", lambda length, delay=1: OWN)
    given = recipes.own_task(name, length=8) if name == "own" else load_config(name).unlock()
    given.update(changes)
    with pytest.raises(InputError, match=message):
        train(given, tmp_path)
    assert not any(tmp_path.iterdir())
    assert len(methods.unused_fields(methods.resolve(given))) == 1  # As a stored run is opened.


def test_a_recipes_own_rule_does_not_bar_another_core_or_task(tmp_path):
    def prepared(changes):
        return prepare(load_config("smt/needle_long", changes), RunFolder(tmp_path), tmp_path)

    lstm = {"core.name": "lstm", "method": "bptt"}
    assert prepared(lstm).config.model.updater == "gated"
    register_task("own", lambda length: OWN)
    assert prepared({"task.name": "own"}).config.task.symbols == 16
    with pytest.raises(InputError, match=r"does not use task\.symbols"):
        prepared({"task.name": "own", "task.symbols": 4})
    with pytest.raises(InputError, match=r"does not use model\.updater"):
        prepared(lstm | {"model.updater": "mlp"})


@pytest.mark.parametrize("core", CORES.factories)
@pytest.mark.parametrize("name", ["smt/needle_srwm", "fewshot/delayed", "rl/recall"])
def test_any_core_takes_a_bundled_configs_sizes(name, core):
    assert not methods.unused_fields(methods.resolve(load_config(name, {"core.name": core})))


def test_only_fields_that_say_so_may_change_on_resuming():
    stored = methods.resolve(load_config("smt/needle"))
    free = {"eval.batch_size": 2, "model.fused_attention": False, "phases": "smt,dmt"}
    assert not resuming.changes(stored, methods.resolve(load_config("smt/needle", free)))
    other = methods.resolve(load_config("smt/needle", {"phases": "smt", "model.heads": 2}))
    assert [x.split()[0] for x in resuming.changes(stored, other)] == ["model.heads", "phases"]

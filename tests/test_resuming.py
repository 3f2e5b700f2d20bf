"""What may go on in a run's folder: one run at a time, under the same config, on any storage."""

import errno
import fcntl
import shlex
import shutil
import subprocess
import sys

import chex
import pytest

import srwm_smt
from srwm_smt import InputError, cli, load_config, storage
from srwm_smt import config as configs
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs.preparing import prepare
from srwm_smt.smt import standard
from srwm_smt.training import checkpoints
from tests.bucket import bucket  # noqa: F401
from tests.helpers import PAPERS_NEEDLE, TINY, assert_close, logged

SMALL = {name: x for name, x in TINY.items() if name != "bptt.steps"} | {"dmt.eval_every": 0}


def train(folder, **changes):
    return srwm_smt.train(load_config("smt/needle", SMALL | changes), folder)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    path = tmp_path_factory.mktemp("finished")
    train(path)
    return path


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_a_second_run_is_refused_until_the_first_is_killed(copy):
    hold = (
        "import sys; from srwm_smt.run_folder import RunFolder\n"
        "with RunFolder.at(sys.argv[1]).locked(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, copy], **pipes) as first:
        first.stdout.readline()
        with pytest.raises(InputError, match="Another run is training in"):
            train(copy)
        first.kill()
    with RunFolder.at(copy).locked():
        pass


def test_a_disk_with_no_locks_refuses_a_second_run_but_not_a_killed_one(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(storage, "_RENEW_SECONDS", 0.2)
    (tmp_path / ".lock").write_text("1\nanother-host\n")  # What a run that was killed there left.
    with RunFolder.at(tmp_path).locked() as check:
        with pytest.raises(InputError, match="Another run"), RunFolder.at(tmp_path).locked():
            pass
        check()
    assert not (tmp_path / ".lock").exists()


@pytest.mark.slow
def test_muon_resumes_with_its_state_sharded(tmp_path):
    muon = {"smt.optimizer": "muon", "smt.schedule": "constant", "smt.warmup_share": 0.0}
    muon |= {"smt.steps": 4, "smt.eval_every": 0, "dmt.steps": 0, "shard_state": True}
    train(tmp_path / "resumed", **muon | {"smt.steps": 2})
    resumed, whole = (train(tmp_path / name, **muon) for name in ("resumed", "whole"))
    assert_close(resumed._params, whole._params, 1e-6)


@pytest.mark.slow
def test_the_current_phase_grows_under_the_schedule_that_it_began_with(tmp_path):
    long = {"smt.schedule": "inverse_sqrt", "smt.warmup_share": 0.5, "smt.eval_every": 0}
    long |= {"smt.steps": 6, "dmt.steps": 0}
    train(tmp_path / "grown", **long | {"smt.steps": 4})
    grown = train(tmp_path / "grown", **long, log_every=2, checkpoint_seconds=1.0)
    planned = train(tmp_path / "planned", **long | {"smt.schedule_steps": 4})
    assert (grown.results["step"], grown.config.smt.schedule_steps) == (6, 4)
    last = [logged(tmp_path / x)[-2:] for x in ("grown", "planned")]
    assert last[0] == last[1]
    assert train(tmp_path / "grown", **long).config.smt.to_dict() == planned.config.smt.to_dict()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"smt.steps": 4}, "smt.steps was 3 and is now 4"),
        ({"dmt.steps": 2}, "dmt.steps was 3 and is now 2"),
        ({"dmt.steps": 5, "dmt.schedule_steps": 5}, "dmt.schedule_steps was 0 and is now 5"),
    ],
)
def test_any_other_change_of_length_is_refused(copy, changes, message):
    with pytest.raises(InputError, match=message):
        train(copy, **changes)
    assert (copy / "results.json").exists()


RECIPE = """
from srwm_smt.smt import recipes

def get_config(variant):
    config = recipes.own_task("needle", variant, length=8, symbols=4)
    config.model.context = config.task.get_oneway_ref("length") // {0}
    config.smt.learning_rate = {0}e-3
    return config
"""


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Replaces the bundled configs by one, whose recipe depends on a version."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "read_progress", lambda _: checkpoints.Progress(phase="smt"))

    def install(version, name="smt/old"):
        (tmp_path / "recipe.py").write_text(RECIPE.format(version))
        monkeypatch.setattr(configs, "bundled", lambda: {name: tmp_path / "recipe.py"})

    install(1)
    return install


def launch(config, **changes):
    """The config that `train` would use. It leaves a record, and the mark of a checkpoint."""
    folder = RunFolder.at("run")
    config = load_config(config, changes) if isinstance(config, str) else config
    config, _, record = prepare(config, folder, folder.path)
    folder.write_record(record)
    (folder.checkpoints / "1").mkdir(parents=True, exist_ok=True)
    return config.to_dict()


def test_a_run_keeps_its_settings_under_a_new_or_renamed_recipe(release, monkeypatch):
    own = {"task.length": 16, "seed": 1}
    began = launch("smt/old", **own, time_budget_seconds=1)
    release(2)
    with pytest.warns(UserWarning, match=r"model\.context=16, smt\.learning_rate=0\.001\.$"):
        assert launch("smt/old", **own) == began | {"time_budget_seconds": 0}
    release(4, "smt/new")
    monkeypatch.setitem(configs.REPLACED_CONFIGS, "smt/old", ("smt/new", ""))
    with pytest.warns(UserWarning, match="keeps what it began with"):
        assert launch("smt/new", **own) == began | {"time_budget_seconds": 0}


@pytest.mark.usefixtures("release")
def test_the_callers_own_changes_are_refused():
    launch("smt/old", seed=1)
    edited = load_config("smt/old", {"seed": 1})
    edited.model.width = 16
    for config, message in [
        (load_config("smt/old"), "seed was 1 and is now 0"),
        (load_config("smt/old", {"seed": 2}), "seed was 1 and is now 2"),
        (load_config("smt/old:paper", {"seed": 1}), "model.width was 64 and is now 256"),
        (edited, "model.width was 64 and is now 16"),
    ]:
        with pytest.raises(InputError, match=message):
            launch(config)


def test_ones_own_task_resumes_under_the_recipe_that_it_began_with(release, monkeypatch):
    began = launch("recipe.py")
    sizes = standard.sizes
    monkeypatch.setattr(standard, "sizes", lambda data: sizes(data) | {"model.width": 48})
    with pytest.warns(UserWarning, match=r"keeps what it began with: model\.width=64\.$"):
        assert launch("recipe.py") == began


def test_an_edit_to_ones_own_file_is_refused(release):
    launch("recipe.py")
    release(2)
    with pytest.raises(InputError, match=r"smt\.learning_rate was 0\.001 and is now 0\.002"):
        launch("recipe.py")


def test_a_file_that_loads_a_bundled_config_owns_what_it_sets(release, tmp_path):
    text = "import srwm_smt\nget_config = lambda _: srwm_smt.load_config('smt/old', {})"
    (tmp_path / "mine.py").write_text(text.format({"model.width": 16}))
    began = launch("mine.py")
    release(2)
    with pytest.warns(UserWarning, match="keeps what it began with"):
        assert launch("mine.py") == began
    (tmp_path / "mine.py").write_text(text.format({}))
    release(1)
    with pytest.raises(InputError, match=r"model\.width was 16 and is now 64"):
        launch("mine.py")


@pytest.mark.filterwarnings("error:The run keeps")
def test_a_phase_grows_with_one_that_it_follows(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "read_progress", lambda _: checkpoints.Progress(phase="bptt"))
    was = launch(PAPERS_NEEDLE, method="bptt", **{"smt.steps": 10})["bptt"]["steps"]
    for _ in range(2):
        now = launch(PAPERS_NEEDLE, method="bptt", **{"smt.steps": 15})["bptt"]
        assert (now["steps"], now["schedule_steps"]) == (was + 5, was)


@pytest.mark.slow
def test_steps_past_the_end_of_a_decay_train(copy):
    before = srwm_smt.load(copy)
    longer = train(copy, **{"dmt.steps": 9})
    assert longer.results["deployed_step"] == 12
    assert longer.results["valid/drift"] < before.results["valid/drift"]


def test_the_advised_command_is_the_callers_with_longer_training_in_a_new_folder(finished):
    *_, advice = RunFolder.at(finished).read("diagnosis.json")
    given = [f"--config.{name}={x}" for name, x in (SMALL | {"smt.steps": 12}).items()]
    words = ["Try:", "srwm-smt", "train", "--config=smt/needle", f"--workdir={finished}-2", *given]
    assert sorted(shlex.split(advice)) == sorted(words)


@pytest.mark.slow
def test_a_refused_change_comes_with_a_command_that_trains_it(copy):
    with pytest.raises(InputError, match="To start afresh: srwm-smt train") as refusal:
        train(copy, **{"smt.steps": 4})
    cli.main(shlex.split(str(refusal.value).partition("srwm-smt")[2]))
    assert srwm_smt.load(f"{copy}-2").results["step"] == 7


@pytest.mark.slow
def test_the_diagnosis_ends_with_a_command_that_follows_its_advice(tmp_path):
    first = train(tmp_path / "my run", seed=3)
    *_, finding, advice = RunFolder.at(tmp_path / "my run").read("diagnosis.json")
    assert finding.startswith("The teacher is at chance")
    cli.main(shlex.split(advice.removeprefix("Try: srwm-smt")))
    second = srwm_smt.load(tmp_path / "my run-2").config.to_dict()
    assert second == first.config.to_dict() | {"smt": second["smt"], "bptt": second["bptt"]}
    assert second["smt"]["steps"] == 12


@pytest.mark.slow
def test_a_run_in_a_bucket_resumes_and_opens_as_a_local_one(finished, bucket):  # noqa: F811
    workdir = f"{bucket}/runs/a"
    assert not train(workdir, time_budget_seconds=1e-9).results["finished"]
    folder = RunFolder.at(workdir)
    # What a kill leaves there: a step's folder with no mark of success.
    storage.write_whole(folder.checkpoints / "3/state/_METADATA", "{")
    assert folder.saved_steps() == [1]
    train(workdir)
    chex.assert_trees_all_equal(srwm_smt.load(workdir)._params, srwm_smt.load(finished)._params)
    assert logged(folder) == logged(finished)
    assert len(list(folder.events.iterdir())) == 2
    assert str(srwm_smt.report(workdir)) == f"{workdir}/report.html"
    assert not (folder.path / ".lock").exists()

    (folder.checkpoints / "6/progress/metadata").write_text("")
    with pytest.warns(RuntimeWarning, match="Using that of step 5"):
        assert train(workdir).results["step"] == 6
    found = srwm_smt.sweep(
        load_config("smt/needle", SMALL | {"init_from": workdir}), f"{bucket}/sweep"
    )
    assert found.cells[0]["step"] == 3


def test_a_lease_refuses_while_it_is_renewed_and_lapses_after_a_kill(bucket):  # noqa: F811
    folder = storage.as_path(f"{bucket}/run")
    with (
        RunFolder.at(folder).locked(),
        pytest.raises(InputError, match="Another run"),
        RunFolder.at(folder).locked(),
    ):
        pass
    (folder / ".lock").write_text("killed 3")
    with RunFolder.at(folder).locked() as check:
        check()
    with RunFolder.at(folder).locked() as check:
        (folder / ".lock").write_text("successor")
        with pytest.raises(InputError, match="Another run"):
            check()
    assert (folder / ".lock").read_text() == "successor"


@pytest.mark.parametrize("path", ["s3://bucket/run", "gs:/bucket/run"])
def test_other_addresses_are_not_taken_for_folders(path):
    with pytest.raises(InputError, match="starts with gs://"):
        train(path)

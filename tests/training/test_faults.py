"""Each fault of a long run, caused on purpose."""

import contextlib
import dataclasses
import resource
import shutil
import signal

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from srwm_smt import DivergenceError, InputError
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints, loop
from tests.helpers import damaged
from tests.training.regression import FIRST, PARAMS, PLAN, SECOND, train


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Its checkpoints are those of steps 4 and 7."""
    path = tmp_path_factory.mktemp("whole")
    return path, train(path)[1]


def assert_ends_as(whole, path):
    chex.assert_trees_all_equal(train(path)[1], whole[1])
    assert RunFolder.at(path).read_metrics() == RunFolder(whole[0]).read_metrics()


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_the_step_and_ends_the_run(whole, tmp_path, number, ending):
    def validate(params):
        signal.raise_signal(number)
        return PLAN.validate(params)

    handler = signal.getsignal(number)
    with pytest.raises(ending):
        train(tmp_path, validate=validate)
    assert RunFolder(tmp_path).saved_steps() == [2]
    assert signal.getsignal(number) == handler
    assert_ends_as(whole, tmp_path)


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, validate=lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert RunFolder(tmp_path).saved_steps() == []


@pytest.mark.parametrize("item", ["state", "deployed", "progress"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, item, capsys):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/7" / item)
    with pytest.warns(RuntimeWarning, match="checkpoints/7 cannot be read.*step 4"):
        assert_ends_as(whole, copy)
    assert "Resuming from step 4" in capsys.readouterr().out
    assert (copy / "damaged/7.1").is_dir()


def test_with_every_checkpoint_damaged_nothing_is_touched(whole, tmp_path):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    for step in (4, 7):
        shutil.rmtree(copy / f"checkpoints/{step}/state")
    with pytest.raises(InputError, match=r"7 cannot be read.*4 cannot be read"):
        train(copy)
    assert RunFolder(copy).saved_steps() == [4, 7]
    assert RunFolder(copy).read_metrics() == RunFolder(whole[0]).read_metrics()


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_no_damage_to_a_checkpoints_files_changes_the_result(whole, tmp_path):
    rng = np.random.default_rng(0)
    files = sorted(x for x in (whole[0] / "checkpoints").rglob("*") if x.is_file())
    for i, file in enumerate(x for x in files if x.name.startswith("_C") or "7" in x.parts):
        copy = shutil.copytree(whole[0], tmp_path / str(i))
        (copy / file.relative_to(whole[0])).write_bytes(damaged(rng, file.read_bytes()))
        assert_ends_as(whole, copy)


def test_altered_weights_that_orbax_reads_fail_the_checksum(whole, tmp_path):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/7/deployed")
    shutil.copytree(copy / "checkpoints/4/deployed", copy / "checkpoints/7/deployed")
    with pytest.warns(RuntimeWarning, match="checksum of deployed"):
        assert checkpoints.read_deployed(RunFolder(copy))[0].step == 4


@contextlib.contextmanager
def disk_with_room_for(size):
    """No file may grow past `size`. Python ignores the signal, so the write fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.filterwarnings("ignore:Error writing persistent compilation cache")
@pytest.mark.parametrize(
    ("room", "message"),
    [(200_000, "Is the disk full.*step 1 is kept"), (10, "metrics.jsonl could not be written")],
)
def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(tmp_path, room, message, capsys):
    large = PARAMS | {"c/w": jnp.asarray(np.random.default_rng(0).normal(size=200_000))}
    folder = RunFolder(tmp_path)
    loop.train(dataclasses.replace(PLAN, time_budget_seconds=1e-9), large, folder)
    lines = folder.read_metrics()
    with pytest.raises(OSError, match=message), disk_with_room_for(room):
        loop.train(PLAN, large, folder)
    assert folder.saved_steps() == [1]
    assert folder.read_metrics()[:1] == lines
    loop.train(PLAN, large, folder)
    assert "Resuming from step 1" in capsys.readouterr().out
    assert sorted(x.name for x in folder.checkpoints.iterdir()) == ["4", "7"]


def test_weights_that_overflow_after_a_finite_loss_are_not_saved(tmp_path):
    overflowing = dataclasses.replace(SECOND, optimizer=optax.sgd(jnp.inf))
    with pytest.raises(DivergenceError, match="at step 5, in second: a weight"):
        train(tmp_path, phases=[FIRST, overflowing], checkpoint_seconds=0)
    assert RunFolder(tmp_path).saved_steps() == [3, 4]

"""Each fault of a long run, caused on purpose."""

import contextlib
import dataclasses
import errno
import logging
import os
import resource
import shutil
import signal
import subprocess
import sys

import chex
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from srwm_smt import DivergenceError, InputError
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints, loop
from srwm_smt.training.metrics import MetricLog
from tests.helpers import ROOT, damaged, logged
from tests.training.regression import FIRST, PARAMS, PLAN, SECOND, train


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Its checkpoints are those of steps 6 and 7."""
    path = tmp_path_factory.mktemp("whole")
    return path, train(path)[1]


def assert_ends_as(whole, path):
    chex.assert_trees_all_equal(train(path)[1], whole[1])
    assert logged(path) == logged(whole[0])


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
    assert RunFolder(tmp_path).saved_steps() == [1, 2]
    assert signal.getsignal(number) == handler
    assert_ends_as(whole, tmp_path)


def test_a_hangup_stays_ignored_under_nohup(tmp_path):
    def validate(params):
        signal.raise_signal(signal.SIGHUP)
        return PLAN.validate(params)

    earlier = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(tmp_path, validate=validate)[0].step == 7
    finally:
        signal.signal(signal.SIGHUP, earlier)


def python(program, *arguments, **options):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, text=True, timeout=600, **options)


HANG_UP = """
import os, pty, signal, sys
from tests.training.regression import train

signal.signal(signal.SIGHUP, signal.SIG_DFL)
window, terminal = pty.openpty()
os.close(os.open(os.ttyname(terminal), os.O_RDWR))  # Now it is this session's terminal.
os.dup2(terminal, 1), os.dup2(terminal, 2)

def validate(params):
    os.close(window)  # The kernel sends SIGHUP, and every later write fails.
    return {"loss": 0.0}

train(sys.argv[1], validate=validate)
"""


def test_a_closed_terminal_saves_the_step(tmp_path):
    assert python(HANG_UP, tmp_path, start_new_session=True).returncode == 128 + signal.SIGHUP
    assert RunFolder(tmp_path).saved_steps() == [1, 2]


def test_a_second_ctrl_c_does_not_wait(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, validate=lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert RunFolder(tmp_path).saved_steps() == [1]


@pytest.mark.parametrize("item", ["state", "deployed", "progress"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, item, capsys):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/7" / item)
    with pytest.warns(RuntimeWarning, match="checkpoints/7 cannot be read.*step 6"):
        assert_ends_as(whole, copy)
    assert "Resuming from step 6" in capsys.readouterr().out
    assert (copy / "damaged/7.1").is_dir()


def test_with_every_checkpoint_damaged_nothing_is_touched(whole, tmp_path):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    for step in (6, 7):
        shutil.rmtree(copy / f"checkpoints/{step}/state")
    with pytest.raises(InputError, match=r"7 cannot be read.*6 cannot be read"):
        train(copy)
    assert RunFolder(copy).saved_steps() == [6, 7]
    assert logged(copy) == logged(whole[0])


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_no_damage_to_a_checkpoints_files_changes_the_result(whole, tmp_path):
    rng = np.random.default_rng(0)
    files = sorted(x for x in (whole[0] / "checkpoints").rglob("*") if x.is_file())
    for i, file in enumerate(x for x in files if x.name.startswith("_C") or "7" in x.parts):
        copy = shutil.copytree(whole[0], tmp_path / str(i))
        (copy / file.relative_to(whole[0])).write_bytes(damaged(rng, file.read_bytes()))
        assert_ends_as(whole, copy)


def test_a_file_out_of_reach_stops_the_run_and_discards_nothing(whole, tmp_path):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    refused = set()
    for file in sorted(x for x in (copy / "checkpoints/7").rglob("*") if x.is_file()):
        # A link to itself cannot be opened, even by root, and `exists` takes it for missing.
        kept = file.rename(tmp_path / "kept")
        file.symlink_to(file.name)
        try:
            assert train(copy)[0].step == 7  # Not every file is needed.
        except OSError as error:
            refused.add(str(error).partition(" could not be read")[0])
        kept.replace(file)
        assert not (copy / "damaged").exists(), file
    assert refused == {str(copy / "checkpoints/7" / x) for x in ("state", "deployed", "progress")}
    assert_ends_as(whole, copy)


def failing_to_restore(monkeypatch, error, under):
    restore = ocp.StandardCheckpointHandler.restore

    def failing(self, path, **options):
        if path.parent.name == "7" and os.fspath(path).startswith(str(under)):
            raise Exception("Encountered error while reading array index") from error
        return restore(self, path, **options)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "restore", failing)


@pytest.mark.parametrize(
    "error", [OSError(errno.EMFILE, "Too many open files"), MemoryError(), RuntimeError("new")]
)
def test_a_fault_that_is_no_damage_discards_nothing(whole, tmp_path, monkeypatch, error):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    failing_to_restore(monkeypatch, error, under="/")
    for read in (train, lambda path: checkpoints.read_deployed(RunFolder(path))):
        with pytest.raises(OSError, match=r"checkpoints/7/\w+ could not be read.*try again"):
            read(copy)
    assert RunFolder(copy).saved_steps() == [6, 7]
    assert logged(copy) == logged(whole[0])


@pytest.mark.parametrize(
    "error", [FileNotFoundError(), ValueError("UNAVAILABLE: Error reading gs://b/d: 503")]
)
def test_a_fault_of_the_storage_that_looks_like_damage_costs_no_step(
    whole, tmp_path, monkeypatch, capsys, error
):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    failing_to_restore(monkeypatch, error, under=copy)
    assert_ends_as(whole, copy)
    assert "Resuming from step 7" in capsys.readouterr().out


def test_altered_weights_that_orbax_reads_fail_the_checksum(whole, tmp_path):
    copy = shutil.copytree(whole[0], tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints/7/deployed")
    train(tmp_path / "early", time_budget_seconds=1e-9)
    shutil.copytree(tmp_path / "early/checkpoints/1/deployed", copy / "checkpoints/7/deployed")
    with pytest.warns(RuntimeWarning, match="checksum of deployed"):
        assert checkpoints.read_deployed(RunFolder(copy))[0].step == 6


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
    [(200_000, "full.*step 1 is kept.*too large"), (10, "metrics.jsonl could not be written")],
)
def test_a_full_disk_is_named_and_keeps_the_last_checkpoint(tmp_path, room, message, capsys):
    large = PARAMS | {"c/w": jnp.asarray(np.random.default_rng(0).normal(size=200_000))}
    folder = RunFolder(tmp_path)
    loop.train(dataclasses.replace(PLAN, time_budget_seconds=1e-9), large, folder)
    lines = logged(folder)
    with pytest.raises(OSError, match=message), disk_with_room_for(room):
        loop.train(PLAN, large, folder)
    assert folder.saved_steps() == [1]
    assert logged(folder)[:1] == lines
    loop.train(PLAN, large, folder)
    assert "Resuming from step 1" in capsys.readouterr().out
    assert sorted(x.name for x in folder.checkpoints.iterdir()) == ["6", "7"]


FAIL_TO_WRITE_OR_READ = """
import resource, sys
import jax.numpy as jnp, numpy as np
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints, loop
from tests.training.regression import PARAMS, PLAN

folder, rows = RunFolder.at(sys.argv[1]), np.random.default_rng(0).normal(size=(8, 20_000))
many = PARAMS | {f"c/{i}": jnp.asarray(row) for i, row in enumerate(rows)}
resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
try:
    checkpoints.read_deployed(folder) if folder.saved_steps() else loop.train(PLAN, many, folder)
except (OSError, ValueError) as error:
    sys.exit(str(error))
"""


def only_message(folder, room=resource.RLIM_INFINITY):
    ended = python(FAIL_TO_WRITE_OR_READ, folder, room, capture_output=True)
    (message,) = (x for x in ended.stderr.splitlines() if x.strip() and "%|" not in x)
    return message


def test_a_disk_too_full_for_the_first_checkpoint_gives_one_message(tmp_path):
    message = only_message(tmp_path, room=20_000)
    start = f"A checkpoint could not be written to {tmp_path / 'checkpoints'}. Is the disk full?"
    assert message.startswith(start)
    assert os.strerror(errno.EFBIG) in message


def test_many_damaged_arrays_give_one_message(tmp_path):
    copy = shutil.copytree(ROOT / "tests/formats/1/smt", tmp_path / "copy")
    files = copy.glob("checkpoints/1/deployed/ocdbt.process_0/d/*")
    max(files, key=os.path.getsize).unlink()
    assert only_message(copy).startswith(f"The checkpoint {copy}/checkpoints/1 cannot be read")


def test_a_run_with_no_fault_leaves_pythons_hooks_alone(tmp_path):
    def hooks():
        return sys.unraisablehook, [*logging.getLogger("asyncio").filters]

    before = hooks()
    train(tmp_path, time_budget_seconds=1e-9)
    assert hooks() == before


def test_events_that_fill_the_disk_give_an_error_at_once(tmp_path):
    """TensorBoard's usual writer would lose the error in its thread, and then block."""
    values = {f"x{i}": 0 for i in range(50)}  # They take more room as events than as JSON.
    message = "tensorboard could not be written"
    with (
        MetricLog(RunFolder(tmp_path), 0) as log,
        pytest.raises(OSError, match=message),
        disk_with_room_for(1000),
    ):
        log.write(1, "first", values)


def test_weights_that_overflow_after_a_finite_loss_are_not_saved(tmp_path):
    overflowing = dataclasses.replace(SECOND, optimizer=optax.sgd(jnp.inf))
    with pytest.raises(DivergenceError, match="at step 5, in second: a weight"):
        train(tmp_path, phases=[FIRST, overflowing], checkpoint_seconds=0)
    assert RunFolder(tmp_path).saved_steps() == [3, 4]

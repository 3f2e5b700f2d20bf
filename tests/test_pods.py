"""Real processes: many devices, two hosts on loopback, signals and kills."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import pytest

from srwm_smt.run_folder import RunFolder
from srwm_smt.training import checkpoints
from tests.helpers import TINY, assert_close, logged, pattern_files, write_files

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("SRWM_SMT_TEST_KILLS", "1"))
"""For each method."""
PATIENCE = 600


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    """With every source of randomness and every statistic of the whole batch switched on."""
    data = write_files(tmp_path_factory.mktemp("data"), pattern_files(20, 4))
    book = tmp_path_factory.mktemp("text") / "book.txt"
    book.write_text("the cat sat on the mat, and then it left. " * 60)
    smt = TINY | {"task.path": book, "model.context": 4, "dmt.rollout": 5}
    smt |= {"smt.batch_size": 8, "dmt.batch_size": 8, "smt.memory_noise": 0.1}
    fewshot = {"data.path": data, "episode.ways": 2, "episode.shots": 1, "episode.queries": 2}
    fewshot |= {"vision.frozen": False, "vision.dropout": 0.1, "core.dropout": 0.1}
    fewshot |= {"pretrain.steps": 3, "train.steps": 3, "train.feature_noise": 0.1}
    fewshot |= {"core.layers": 1, "log_every": 1}
    rl = {"train.steps": 100_000, "train.eval_every": 0}
    return {
        name: [f"--config={config}:smoke", *(f"--config.{k}={v}" for k, v in changes.items())]
        for name, config, changes in [
            ("smt", "smt/text", smt),
            ("fewshot", "fewshot/fc100", fewshot),
            ("rl", "rl/recall", rl),
        ]
    }


@contextlib.contextmanager
def launched(flags, folder, *, hosts=1, devices=1, program=("-m", "srwm_smt"), own=((), ())):
    """The processes of one run. Each one's output is in a file, at its `log`."""
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": str(devices),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
        "JAX_COMPILATION_CACHE_DIR": jax.config.jax_compilation_cache_dir,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        coordinator = f"--coordinator=127.0.0.1:{probe.getsockname()[1]}"
    processes = []
    try:
        for i in range(hosts):
            place = [coordinator, f"--host_count={hosts}", f"--host_index={i}"] * (hosts > 1)
            command = [sys.executable, *program, "train", f"--workdir={folder}", *flags, *place]
            with (log := folder.with_suffix(f".{i}.log")).open("w") as file:
                streams = {"stdout": file, "stderr": file}
                processes.append(subprocess.Popen([*command, *own[i]], env=environment, **streams))
            processes[-1].log = log
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def outputs(processes, status=0):
    for process in processes:
        assert process.wait(PATIENCE) == status, process.log.read_text()
    return [process.log.read_text() for process in processes]


def run(*arguments, status=0, **options):
    with launched(*arguments, **options) as processes:
        return outputs(processes, status)


def wait_until(condition, processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert all(x.poll() is None for x in processes), [x.log.read_text() for x in processes]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def losses(folder):
    lines = [*RunFolder(folder).read_metrics(), RunFolder(folder).read("results.json")]
    return [{k: x for k, x in line.items() if k.endswith("loss") or k == "step"} for line in lines]


@pytest.mark.parametrize("method", ["smt", "fewshot"])
def test_one_device_eight_and_two_hosts_give_the_same_losses(commands, method, tmp_path):
    flags, sharded = commands[method], [*commands[method], "--config.shard_state"]
    run(flags, tmp_path / "one")
    run(flags, tmp_path / "eight", devices=8)
    lead, other = run(sharded, tmp_path / "two", hosts=2, devices=2)
    assert ("Report:" in lead, "Report:" in other) == (True, False)
    for name in ("eight", "two"):
        *training, results = losses(tmp_path / name)
        assert_close([*training, results], losses(tmp_path / "one"), 1e-3)
        assert_close(training[0], losses(tmp_path / "one")[0], 1e-5)
    if method == "smt":  # A sharded checkpoint of eight devices goes to one, and back.
        one_step = "--config.time_budget_seconds=1e-9"
        run([*sharded, one_step], tmp_path / "moved", devices=8)
        assert "Resuming from step 1" in run([*flags, one_step], tmp_path / "moved")[0]
        assert "Resuming from step 2" in run(sharded, tmp_path / "moved", devices=8)[0]
        assert_close(losses(tmp_path / "moved"), losses(tmp_path / "one"), 1e-4)


PRINT_HASHES = """
import hashlib, sys
import jax, numpy as np
from srwm_smt import cli
from srwm_smt.rl.collector import Collector

def digest(tree):
    local = (np.asarray(x.addressable_data(0)).tobytes() for x in jax.tree.leaves(tree))
    return hashlib.md5(b"".join(local)).hexdigest()

def spied(self, params, take=Collector.next):
    batch = take(self, params)
    print(f"<{digest(params)} {digest(batch.actions)}>", flush=True)
    return batch

Collector.next = spied
cli.main()
"""


def test_agents_on_two_hosts_agree_stop_together_and_do_not_outlive_each_other(commands, tmp_path):
    flags, folder = [*commands["rl"], "--host_timeout=20"], RunFolder(tmp_path / "run")
    with launched(flags, folder.path, hosts=2, program=("-c", PRINT_HASHES)) as processes:
        wait_until(lambda: len(folder.read_metrics()) > 3, processes)
        processes[1].send_signal(signal.SIGTERM)
        seen = [np.array(re.findall(r"<(\w+) (\w+)>", x)) for x in outputs(processes, 143)]
    steps = len(seen[0])
    assert folder.saved_steps() == [steps]
    np.testing.assert_array_equal(seen[0][:, 0], seen[1][:, 0])
    assert len(set(seen[0][:, 0])) == steps
    assert (seen[0][:, 1] != seen[1][:, 1]).all()  # Each host plays its own games.

    with launched(flags, folder.path, hosts=2) as processes:
        wait_until(lambda: folder.read_metrics()[-1]["step"] > steps, processes)
        processes[1].kill()
        assert processes[0].wait(PATIENCE) != 0
    assert f"Resuming from step {steps}" in processes[0].log.read_text()


def test_a_mistake_on_one_host_ends_both_with_one_message(commands, tmp_path):
    own = (), ("--config.task.path=nowhere.txt",)
    for text in run(commands["smt"], tmp_path / "run", hosts=2, own=own, status=2):
        assert "nowhere.txt" in text
        assert "Traceback" not in text
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", ["smt", "fewshot"])
def test_a_kill_at_any_moment_changes_nothing(commands, method, tmp_path):
    # A save after every step, so that most kills meet one.
    flags, whole = [*commands[method], "--config.checkpoint_seconds=0"], RunFolder(tmp_path / "0")
    run(flags, whole.path)
    rng = np.random.default_rng(0)
    for i in range(1, KILLS + 1):
        folder, lines = RunFolder(tmp_path / str(i)), rng.integers(len(whole.read_metrics()))
        with launched(flags, folder.path) as processes:
            wait_until(
                lambda: folder.metrics.exists() and len(folder.read_metrics()) >= lines,  # noqa: B023
                processes,
            )
            time.sleep(rng.uniform(0, 0.2))
        assert processes[0].returncode == -signal.SIGKILL
        print(f"Killed among {sorted(x.name for x in folder.checkpoints.glob('*'))}")
        assert "Warning" not in run(flags, folder.path)[0]
        chex.assert_trees_all_equal(*(checkpoints.read_deployed(x)[1] for x in (folder, whole)))
        assert logged(folder) == logged(whole)

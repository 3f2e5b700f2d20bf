"""The pod launchers, with stand-ins for the programs that they call."""

import json
import os
import shlex
import signal
import subprocess
import sys

import pytest

from tests.helpers import ROOT, write_files

FLAGS = ["--config=smt/needle", "--workdir=gs://b/a run", "--config.task.prompt=It's $HOME;\n`é`"]
LAUNCHERS = {"tpu": ("gcloud", "slice", "us-west4-a"), "slurm": ("sbatch", "2", "8")}
# Each hands its last flag's value to a shell, as the real one does.
STAND_INS = {
    "gcloud": 'for last; do :; done; exec bash -c "${last#--command=}"',
    "sbatch": 'for last; do :; done; exec sh -c "${last#--wrap=}"',
    "srun": 'shift; exec "$@"',
    "python3": f"exec {sys.executable} -c 'import json, sys; print(json.dumps(sys.argv))' \"$@\"",
}


@pytest.fixture
def call(tmp_path):
    write_files(tmp_path, {name: f"#!/bin/sh\n{x}\n".encode() for name, x in STAND_INS.items()})
    for name in STAND_INS:
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path)}

    def call(*words):
        return subprocess.run(words, env=environment, capture_output=True, text=True, timeout=60)

    call.environment = environment
    return call


@pytest.mark.parametrize("kind", LAUNCHERS)
def test_flags_arrive_unchanged_and_a_dry_run_prints_the_same_command(call, kind):
    script, (program, *place) = ROOT / f"experiments/launch_{kind}.sh", LAUNCHERS[kind]
    expected = ["-c", "-m", "srwm_smt", "train", "--distributed", *FLAGS]
    assert json.loads(call(script, *place, *FLAGS).stdout) == expected
    printed = call(script, "--dry_run", *place, *FLAGS).stdout
    assert shlex.split(printed.partition(" ")[0]) == [program]
    assert json.loads(call("bash", "-c", printed).stdout) == expected
    mistaken = call(script, *FLAGS[:2])
    assert (mistaken.returncode, mistaken.stderr[:6]) == (2, "Usage:")


def test_a_tpu_run_outlives_its_connection_and_is_not_started_twice(call, tmp_path):
    training = "echo started; for i in $(seq 600); do [ -e ~/end ] && break; sleep 0.1; done"
    (tmp_path / "python3").write_text(f"#!/bin/sh\n{training}; echo ended; exit 7\n")
    command, log = (
        [ROOT / "experiments/launch_tpu.sh", "slice", "zone", *FLAGS],
        tmp_path / "srwm-smt.log",
    )
    options = {"env": call.environment, "stdout": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen(command, **options) as connection:
        assert connection.stdout.readline() == b"started\n"
        os.killpg(connection.pid, signal.SIGHUP)
    os.kill(int((tmp_path / "srwm-smt.pid").read_text()), 0)
    assert "training already" in call(*command).stderr
    (tmp_path / "end").touch()
    assert call("flock", log, "cat", log).stdout == "started\nended\n"
    again = call(*command)
    assert (again.returncode, again.stdout) == (7, "started\nended\n")

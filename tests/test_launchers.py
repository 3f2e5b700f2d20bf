"""The pod launchers, with stand-ins for the programs that they call."""

import json
import os
import shlex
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
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    return lambda *words: subprocess.run(words, env=environment, capture_output=True, text=True)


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

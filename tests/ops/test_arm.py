"""The CPU kernels, cross-compiled for 64-bit ARM and run in an emulator."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.helpers import ROOT, assert_close

SOURCES = ROOT / "srwm_smt" / "ops" / "cpu"
TOOLS = ("g++", "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64")


def output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"needs {TOOLS}")
def test_neon_gives_this_machines_numbers(tmp_path):
    native, cross, objdump, emulator = TOOLS
    files = SOURCES / "kernels.cc", ROOT / "tests" / "ops" / "kernel_outputs.cc"
    flags = ["-std=c++17", "-O3", "-ffp-contract=fast", "-static", "-DKERNELS=kernels_portable"]
    results = []
    for compiler, runner in ((native, []), (cross, [emulator])):
        output(compiler, *flags, f"-I{SOURCES}", *files, "-o", tmp_path / compiler)
        lines = output(*runner, tmp_path / compiler).splitlines()
        results.append([np.array(line.split(), float) for line in lines])
    assert len(results[0]) == 38
    assert all(x.any() for x in results[0])
    assert_close(results[1], results[0], 2e-5)
    code = output(objdump, "--disassemble", tmp_path / cross)
    assert sum("fmla" in line and ".4s" in line for line in code.splitlines()) > 1000

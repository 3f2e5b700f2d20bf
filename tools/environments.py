"""Makes the Makefile's virtual environments, with the standard library alone.

install VENV ARGUMENT...       `pip install`, at the versions locked for VENV's Python.
lock VENV [--upgrade]          Rewrites locks/, with VENV's uv.
check-bounds [HOLD...]         Tests a copy of the checkout with no upper bounds.
check-floors                   Tests a copy with every requirement at its lower bound.
"""

from __future__ import annotations  # So that an old Python gets as far as the message below.

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each serves from this Python on. On 3.11, JAX ends at 0.10.2.
LOCKS = {"3.11": ROOT / "locks/python3.11.txt", "3.12": ROOT / "locks/newest.txt"}
# pip's settings that say where packages come from, and the variables in which uv looks for them.
UV_VARIABLES = {"index-url": "UV_DEFAULT_INDEX", "cert": "SSL_CERT_FILE", "proxy": "ALL_PROXY"}
UPPER_BOUND = re.compile(r",<=?[\d.]+")


def output(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), text=True)


def python_in(venv: Path) -> Path:
    """The environment's interpreter. A missing environment is made with this one."""
    if not (venv / "bin/python").exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    return venv.absolute() / "bin/python"


def lock_for(python: Path) -> Path:
    version = output(python, "-c", "import sys; print('%d.%d' % sys.version_info[:2])").strip()
    return LOCKS.get(version, LOCKS["3.12"])


def pip_settings(python: Path) -> dict[str, str]:
    """What `pip install` takes from its files and from the environment."""
    listed = re.findall(r"^(.+?)\.(.+?)=(.*)$", output(python, "-m", "pip", "config", "list"), re.M)
    return {
        name: ast.literal_eval(value)
        for wanted in ("global", "install", ":env:")  # The last wins.
        for section, name, value in listed
        if section == wanted
    }


def uv_pip(python: Path, *arguments: object) -> bool:
    """Whether `uv pip` succeeded, on the index that pip uses. uv reads none of pip's settings."""
    settings, uv = pip_settings(python), python.with_name("uv")
    if "no-index" in settings:
        return False
    if not uv.exists():
        pinned = ["--constraint", LOCKS["3.11"]] if LOCKS["3.11"].exists() else []
        if subprocess.run([python, "-m", "pip", "install", "--quiet", *pinned, "uv"]).returncode:
            return False
    variables = {UV_VARIABLES[name]: x for name, x in settings.items() if name in UV_VARIABLES}
    command = [uv, "pip", *map(str, arguments), "--quiet", "--python", python]
    return not subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode


def install(python: Path, *arguments: object) -> None:
    """With uv, which is ten times as fast, or else with pip, which knows all of its settings."""
    print(f"Installing into {python.parent.parent}", flush=True)
    if not uv_pip(python, "install", *arguments):
        print("uv could not install this, so pip tries.", file=sys.stderr, flush=True)
        pip = [python, "-m", "pip", "install", "--quiet", *map(str, arguments)]
        subprocess.run(pip, cwd=ROOT, check=True)


def lock(python: Path, *options: str) -> None:
    """Pins all but the accelerators' plugins, which JAX pins. An install reads only the pins."""
    for version, path in LOCKS.items():
        # Later Pythons have their own lock, so the first need not offer them newer releases.
        strategy = "fewest" if version == "3.11" else "requires-python"
        if not uv_pip(
            python,
            *("compile", "pyproject.toml", "--extra=dev", "--extra=rl", *options),
            *("--universal", f"--python-version={version}", f"--fork-strategy={strategy}"),
            *("--no-annotate", "--custom-compile-command=make lock", f"--output-file={path}"),
        ):
            sys.exit(f"uv could not write {path}.")


def check(folder: Path, requirements: str, *holds: str) -> None:
    """Runs the quick tests in a copy of the checkout that states other requirements.

    Raises:
        SystemExit: With the verdict, if a test fails.
    """
    shutil.rmtree(folder, ignore_errors=True)
    files = output("git", "-C", ROOT, "ls-files", "-z", "-co", "--exclude-standard").split("\0")
    for name in filter(lambda name: (ROOT / name).is_file(), files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    (folder / "requirements.txt").write_text(requirements)
    python = python_in(folder / ".venv")
    install(python, "--editable", f"{folder}[dev,rl]", *holds)

    tried = []
    for line in filter(UPPER_BOUND.search, (ROOT / "requirements.txt").read_text().splitlines()):
        program = f"import importlib.metadata as m; print(m.version({line.split('>')[0]!r}))"
        tried.append(f"  {output(python, '-c', program).strip():10} for {line}")
    versions = "\n".join(tried)
    print(f"Testing with\n{versions}", flush=True)
    # test_versions.py compares the real requirements with the locks.
    tests = ["--exitfirst", "-m", "not slow and not study", "--ignore=tests/test_versions.py"]
    pytest = [python, "-m", "pytest", "--numprocesses=auto", "--maxprocesses=2"]
    if subprocess.run([*pytest, *tests], cwd=folder).returncode:
        sys.exit(f"FAILED. The bounds must not admit this set, which is in {folder}:\n{versions}")
    print(f"PASSED. The bounds may admit this set:\n{versions}")


def main(command: str = "", *arguments: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11")
    unbounded = UPPER_BOUND.sub("", (ROOT / "requirements.txt").read_text())
    if command == "install" and arguments:
        python = python_in(Path(arguments[0]))
        install(python, "--constraint", lock_for(python), *arguments[1:])
    elif command == "lock" and arguments:
        lock(python_in(Path(arguments[0])), *arguments[1:])
    elif command == "check-bounds":
        check(ROOT / "build/bounds", unbounded, *arguments)
    elif command == "check-floors":
        check(ROOT / "build/floors", unbounded.replace(">=", "=="))
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:  # The command has said why.
        sys.exit(error.returncode)

"""The command that trains again with some fields changed."""

import itertools
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from srwm_smt import config as configs
from srwm_smt import storage


class Call(NamedTuple):
    """How `train` was called.

    Attributes:
        name: what `load_config` was given for its config, if anything.
        changes: the fields that it set beyond that.
        workdir: the run folder.
        data_dir: "" unless it was named.
        objects: the names of the arguments that only Python can pass.
    """

    name: str
    changes: Mapping[str, Any]
    workdir: Path
    data_dir: str
    objects: Sequence[str]

    def again(self, changes: Mapping[str, Any], *, resumes: bool = False) -> str:
        """A line for the shell, or else for Python. Unless it `resumes`, it takes a new folder."""
        here = (
            self.workdir if self.workdir.name not in ("", "..") else storage.absolute(self.workdir)
        )
        others = (here.with_name(f"{here.name}-{i}") for i in itertools.count(2))
        workdir = str(here if resumes else next(x for x in others if not x.exists()))
        changes = {**self.changes, **changes}
        if self.name and not self.objects:
            flags = {"config": self.name, "workdir": workdir, "data_dir": self.data_dir}
            words = [f"--{name}={x}" for name, x in flags.items() if x]
            words += [f"--config.{name}={configs.as_flag(x)}" for name, x in changes.items()]
            return shlex.join(["srwm-smt", "train", *words])
        arguments = [repr(self.name) if self.name else "config", repr(workdir), repr(changes)]
        arguments += [f"data_dir={self.data_dir!r}"] * bool(self.data_dir)
        return f"srwm_smt.train({', '.join([*arguments, *(f'{x}={x}' for x in self.objects)])})"

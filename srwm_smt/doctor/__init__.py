"""What `srwm-smt doctor` runs: checks that this machine can train, and their table.

Each group is a module whose `checks()` gives functions by name. A check raises to fail, issues a
`RuntimeWarning` for what works but not as it should, and returns its row's "detail" with any
measurements. Nothing here imports JAX, so that a broken installation still gets its report.
"""

import collections
import contextlib
import importlib
import io
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from srwm_smt.errors import InputError, summary, unknown_name

Row = dict[str, Any]
Check = Callable[[], Row]

GROUPS = ("installation", "kernels", "training", "speed")


def examine(groups: Sequence[str] = GROUPS) -> list[Row]:
    """Runs every check of `groups`, even after one fails.

    Args:
        groups: some of `GROUPS`.

    Returns:
        A row for each check: "group", "check", "status" ("ok", "warning" or "failed"), "seconds",
        "detail", and its measurements, or after a failure its "traceback".
    """
    if not groups:
        raise InputError(f"groups must name at least one of {', '.join(GROUPS)}; got none.")
    for group in groups:
        if group not in GROUPS:
            raise unknown_name("group of checks", group, GROUPS)
    rows = []
    for group in dict.fromkeys(groups):
        try:
            checks = importlib.import_module(f"{__name__}.{group}").checks()
        except Exception as error:  # Libraries of clashing versions raise anything.
            rows.append({"group": group, "check": "import", "seconds": 0.0} | _failure(error))
            continue
        for name, check in checks.items():
            # If a driver crashes the process, this line says where.
            print(f"Checking {group}: {name}", file=sys.stderr, flush=True)
            rows.append({"group": group, "check": name} | _attempt(check))
    return rows


def warn(message: str) -> None:
    """Gives the running check the status "warning"."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _attempt(check: Check) -> Row:
    start, chatter = time.monotonic(), io.StringIO()
    with (
        warnings.catch_warnings(record=True, action="always", category=RuntimeWarning) as caught,
        contextlib.redirect_stdout(chatter),
        contextlib.redirect_stderr(chatter),
    ):
        try:
            row = {"status": "ok"} | check()
        except Exception as error:  # Each compiler and driver raises its own kind.
            row = _failure(error)
    notes = [str(x.message) for x in caught or () if issubclass(x.category, RuntimeWarning)]
    if notes and row["status"] == "ok":
        row |= {"status": "warning", "detail": " ".join([row["detail"], *dict.fromkeys(notes)])}
    return row | {"seconds": round(time.monotonic() - start, 1)}


def _failure(error: Exception) -> Row:
    kind = "" if isinstance(error, AssertionError | InputError) else f"{type(error).__name__}: "
    trace = "".join(traceback.format_exception(error))
    return {"status": "failed", "detail": f"{kind}{summary(error)}.", "traceback": trace}


def passed(rows: Sequence[Row]) -> bool:
    """Whether no check failed. A warning is not a failure."""
    return all(row["status"] != "failed" for row in rows)


def table(rows: Sequence[Row]) -> str:
    """The rows of `examine` as a Markdown table, and a line that counts them."""
    lines = [("Check", "Status", "Seconds", "Detail"), ("---",) * 4]
    for row in rows:
        status = "FAILED" if row["status"] == "failed" else row["status"]
        detail = " ".join(row["detail"].split()).replace("|", r"\|")
        lines.append((f"{row['group']}: {row['check']}", status, f"{row['seconds']:.1f}", detail))
    width = max(len(line[0]) for line in lines)
    text = "\n".join(f"| {a:{width}} | {b:7} | {c:>7} | {d} |" for a, b, c, d in lines)
    counts = collections.Counter(row["status"] for row in rows)
    return (
        f"{text}\n\n{counts['ok']} ok, {counts['warning']} with a warning, {counts['failed']} "
        f"failed, in {sum(row['seconds'] for row in rows):.0f} seconds."
    )

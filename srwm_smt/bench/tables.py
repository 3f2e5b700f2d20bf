"""Benchmark rows as text."""

from collections.abc import Mapping, Sequence
from typing import Any

_COLUMNS = {
    "operator": ("Operator", "{}"),
    "core": ("Core", "{}"),
    "shape": ("B, T, H, d", "{0[0]}, {0[1]}, {0[2]}, {0[3]}"),
    "implementation": ("Implementation", "{}"),
    "forward_ms": ("Forward, ms", "{:.2f}"),
    "total_ms": ("With backward, ms", "{:.2f}"),
    "ratio": ("Ratio", "{:.1f}"),
    "share": ("Of a large product's rate", "{:.0%}"),
    "peak_mb": ("Peak, MB", "{:.1f}"),
    "working_mb": ("Working, MB", "{:.1f}"),
    "error": ("Error", "{:.0e}"),
    "failure": ("Failure", "{}"),
}


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Formats benchmark results.

    Args:
        rows: from `compare` or `run`.

    Returns:
        A Markdown table, aligned for a terminal, without the columns that no row has.
    """
    columns = []
    for key, (title, form) in _COLUMNS.items():
        cells = [form.format(row[key]).replace("|", r"\|") if key in row else "" for row in rows]
        if any(cells):
            width = max(map(len, [title, *cells]))
            columns.append([cell.ljust(width) for cell in (title, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))

"""Times each implementation of the operators, as `srwm-smt bench` does, at fewer shapes."""

import functools

from srwm_smt.bench import suite
from srwm_smt.doctor import Check, Row, warn
from srwm_smt.ops.selection import OPERATORS


def checks() -> dict[str, Check]:
    return {
        f"{name}, {'x'.join(map(str, shape))}": functools.partial(_timed, name, shape)
        for name, operator in OPERATORS.items()
        for shape in operator.doctor_shapes
    }


def _timed(operator: str, shape: suite.Shape) -> Row:
    rows, times = suite.run([operator], [shape], rounds=2), []
    for row in rows:
        if "failure" in row:
            warn("`{implementation}` could not be timed: {failure}.".format(**row))
        else:
            times.append("{implementation} {total_ms:.2f} ms".format(**row))
    device = suite.machine()["device"]
    return {"detail": f"With backward, on {device}: {', '.join(times)}.", "timings": rows}

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import InputError, bench, cli, ops
from srwm_smt.bench import cores
from srwm_smt.ops import cpu
from tests.helpers import normal

X = normal(0, 3, 50)
DELTA_RULES = "delta_rule", "gated_delta_rule", "channel_gated_delta_rule"


def running_sum(x):
    return jnp.cumsum(x, -1)


@pytest.mark.parametrize(
    ("flags", "rules"),
    [(["--operators=srwm"], ()), pytest.param([], DELTA_RULES, marks=pytest.mark.slow)],
)
def test_the_command_prints_a_table_and_writes_the_same_as_json(tmp_path, capsys, flags, rules):
    files = f"--json={tmp_path / 'out.json'}", f"--plot={tmp_path / 'out.svg'}"
    cli.main(["bench", "--shapes=2x40x3x4", "--rounds=1", *files, *flags])
    printed, record = capsys.readouterr().out, json.loads((tmp_path / "out.json").read_text())
    rows = {(row["operator"], row["implementation"]): row for row in record["rows"]}
    everywhere = ["scan"] if cpu.missing() else ["scan", "cpu"]
    expected = {(x, name) for x in ("srwm", *rules) for name in everywhere}
    assert set(rows) == expected | {(x, "chunked") for x in rules}
    picture = (tmp_path / "out.svg").read_text("utf-8")
    assert all(f"{operator}  2×40×3×4" in picture and name in picture for operator, name in rows)
    for (operator, _), row in rows.items():
        assert row["ratio"] == pytest.approx(rows[operator, "scan"]["total_ms"] / row["total_ms"])
        assert 0 < row["error"] < 1e-5
        # x, y and their gradients.
        assert row["peak_mb"] - row["working_mb"] > 4 * (2 * 40 * 3 * 4) * 4 / 1e6
    assert bench.table(record["rows"]) in printed
    assert [x["core"] for x in record["cores"]] == ["srwm", "gated_deltanet"] * bool(rules)
    assert record["machine"]["jax"] == jax.__version__


def test_the_suite_runs_from_python_with_a_baseline_first():
    plain = {"plain": lambda *xs: ops.delta_rule(*xs, implementation="scan")[0]}
    rows = bench.run(["delta_rule"], [(1, 2, 1, 2)], rounds=1, baselines=plain)
    assert [row["implementation"] for row in rows[:2]] == ["plain", "scan"]
    assert (rows[0]["ratio"], rows[0]["shape"]) == (1, (1, 2, 1, 2))
    assert set(bench.machine()) == {"device", "srwm_smt", "jax", "python"}


def test_whole_cores_are_timed_beside_a_large_product(monkeypatch, capsys):
    monkeypatch.setattr(cores, "_SIDE", 64)
    cli.main(["bench", "--shapes=1x2x1x2", "--operators=", "--cores=fake_sr", "--json=-"])
    (row,) = json.loads(capsys.readouterr().out)["cores"]
    assert (row["core"], row["shape"]) == ("fake_sr", [1, 2, 1, 2])
    assert 0 < row["share"] < 1


def test_a_dash_prints_json_alone(capsys):
    cli.main(["bench", "--shapes=1x2x1x2", "--rounds=1", "--operators=srwm", "--json=-"])
    assert json.loads(capsys.readouterr().out)["rows"][0]["shape"] == [1, 2, 1, 2]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--shapes=2x40x3", "written as 8x1024x16x16, got '2x40x3'"),
        ("--shapes=2x0x3x4", "got '2x0x3x4'"),
        ("--operators=srvm", "Did you mean 'srwm'"),
        ("--cores=srvm", "Did you mean 'srwm'"),
        ("--rounds=0", "rounds"),
        ("--plot=out.txt", "must name a .png"),
        ("--json=absent/out.json", "a folder that exists"),
    ],
)
def test_a_bad_flag_is_refused_before_any_timing(capsys, flag, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["bench", flag])
    assert message in capsys.readouterr().err


def test_compare_takes_a_users_functions_and_outlives_one_that_fails():
    functions = {
        "sum": running_sum,
        "a|b": lambda x: 1.01 * running_sum(x),
        "broken": functools.partial(jax.ffi.ffi_call("absent", X)),
        "untraceable": lambda x: x.reshape(7, 7, 7),
    }
    exact, scaled, broken, untraceable = rows = bench.compare(functions, [X], rounds=1)
    assert (exact["ratio"], exact["error"] < 1e-6) == (1, True)
    assert scaled["error"] == pytest.approx(0.01, rel=1e-3)
    assert "absent" in broken["failure"]
    assert "reshape" in untraceable["failure"]
    assert r"| a\|b " in bench.table(rows)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: running_sum(x) + 1, AssertionError, r"in output by [^,]*$"),
        (lambda x: running_sum(jax.lax.stop_gradient(x)), AssertionError, r"in gradient 0 by 1\.0"),
        (lambda x: running_sum(x).at[0, 0].add(np.nan), AssertionError, "output by inf"),
        (
            lambda x: running_sum(x)[:1],
            InputError,
            r"shapes \[1, 50\], and the reference \[3, 50\]",
        ),
    ],
)
def test_parity_names_what_differs(function, error, message):
    with pytest.raises(error, match=message):
        bench.check_parity(function, running_sum, [X])


def test_the_reference_runs_in_float64():
    def cancels(x):
        return jnp.sin(x + 1e4) - jnp.sin(1e4 + 0 * x)

    assert 1e-5 < bench.check_parity(cancels, cancels, [X], tolerance=1)["output"] < 1e-2


def test_parity_covers_every_output_and_argument():
    arguments = bench.random_inputs("srwm", 1, 3, 2, 4)
    scan = functools.partial(ops.srwm, implementation="scan")
    names = {"output 0", "output 1", "gradient 0", "gradient 1", "gradient 2"}
    assert set(bench.check_parity(scan, scan, arguments)) == names
    with pytest.raises(TypeError, match="argument 1 must have a floating-point dtype"):
        bench.check_parity(scan, scan, [X, X > 0])

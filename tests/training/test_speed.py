"""The loop's overlap with the devices, and what it reports of its speed."""

import dataclasses
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import DivergenceError
from srwm_smt.ops import cpu, products
from srwm_smt.ops.cpu import images
from srwm_smt.run_folder import RunFolder
from srwm_smt.training import costs, hosts, loop, mesh, speed
from srwm_smt.training.step import traced_step
from tests import cards
from tests.training.regression import FIRST, draw, train

LONG = dataclasses.replace(FIRST, steps=12, eval_every=0)


def test_metrics_are_read_after_later_steps_have_started(tmp_path, monkeypatch):
    started, ahead, checked = [], {}, loop._checked

    def step_of(phase, params):
        step = traced_step(phase, params)
        return step._replace(run=lambda *x: started.append(1) or step.run(*x))

    def spied(step, *rest):
        ahead[step] = len(started) - step
        return checked(step, *rest)

    monkeypatch.setattr(loop, "_checked", spied)
    train(tmp_path, phases=[LONG], step_of=step_of)
    assert list(ahead.values()) == [2] * 9 + [1, 0, 0]  # Steps 11 and 12 are saved.


def test_a_divergence_that_is_read_late_names_its_own_step(tmp_path):
    def spoilt(rng, size):
        x, y, mask = draw(rng, size)
        return x, y * (np.nan if rng.bit_generator.seed_seq.entropy[-1:] == [5] else 1), mask

    phase = dataclasses.replace(
        LONG, draw=spoilt, example=lambda _: draw(np.random.default_rng(), 1)
    )
    with pytest.raises(DivergenceError, match="at step 5, in first"):
        train(tmp_path, phases=[phase])
    assert [line["step"] for line in RunFolder(tmp_path).read_metrics()] == [1, 2, 3, 4]


@pytest.mark.parametrize(("failing", "saved"), [(0, 1), (3, 6)])
def test_a_whole_checkpoint_precedes_the_first_and_the_final_validation(tmp_path, failing, saved):
    calls = itertools.count()

    def validate(params):
        if next(calls) == failing:
            raise RuntimeError(RunFolder(tmp_path).saved_steps()[-1])
        return {"loss": 0.0}

    with pytest.raises(RuntimeError, match=f"^{saved}$"):
        train(tmp_path, validate=validate)


def test_hosts_are_polled_about_once_a_second(monkeypatch):
    now, gathered = 0.0, []

    def gather(values):
        gathered.append(now)
        return np.array([values, [now > 5, 0, values[-1] + 3]], np.uint32)

    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(hosts, "gather", gather)
    monkeypatch.setattr(hosts.time, "monotonic", lambda: now)
    poll = hosts.Poll()
    while (agreed := poll.any([False, False])) == [False, False]:
        now += 0.01
    assert agreed == [True, False]  # The other host's wish.
    assert 5 < now < 6.01
    assert len(gathered) < 15
    assert np.diff(gathered)[-1] == pytest.approx(1, abs=0.02)


def test_rates_are_those_since_the_last_reading(monkeypatch):
    times = iter([0, 1, 2, 4, 6])
    monkeypatch.setattr(speed.time, "perf_counter", lambda: next(times))
    meter = speed.Speedometer(tokens=100, flops=1000, step=10)
    with meter.waiting_for_data():
        pass
    assert list(meter.read(12).values()) == [50, 500, 0.25]
    assert list(meter.read(13).values()) == [50, 500, 0]


def test_the_log_has_the_rates_and_shows_a_wait_for_data(tmp_path):
    def slow(rng, size):
        time.sleep(0.05)
        return draw(rng, size)

    train(tmp_path, phases=[dataclasses.replace(LONG, draw=slow)])
    lines = [x for x in RunFolder(tmp_path).read_metrics() if "first/loss" in x]
    assert 0 < max(x["speed/data_wait_fraction"] for x in lines) <= 1
    # 8 × 4 inputs, each of which takes a multiplication and an addition, forward and backward.
    ratios = [x["speed/model_flops_per_second"] / x["speed/tokens_per_second"] for x in lines]
    assert ratios == pytest.approx([4] * 12)


def product(w, x):
    return jnp.tanh(x @ w)


def looped(w, x, step=product):
    return jax.lax.scan(lambda x, _: (step(w, x), None), x, length=7)[0].sum()


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (product, 1),
        (mesh.mapped(product), 1),
        (looped, 7),
        (jax.grad(looped, (0, 1)), 21),
        (jax.grad(functools.partial(looped, step=jax.checkpoint(product)), (0, 1)), 21),
        (lambda w, x: jax.lax.cond(x[0, 0] > 0, product, product, w, x), 1),
    ],
)
def test_flops_count_loops_and_devices_and_no_recomputation(function, count):
    jaxpr = jax.make_jaxpr(function)(np.ones((5, 5)), np.ones((6, 5)))
    assert costs.model_flops(jaxpr) == count * 2 * 6 * 5 * 5


def test_fused_attention_costs_what_plain_attention_does():
    x = jax.ShapeDtypeStruct((2, 64, 3, 8), jnp.bfloat16)
    for fuse in (True, False):
        attend = functools.partial(products.attention, visible=None, causal=False, fuse=fuse)
        gradient = jax.grad(lambda *qkv, attend=attend: attend(*qkv).sum(), (0, 1, 2))
        with cards.as_if("A100"):
            jaxpr = jax.make_jaxpr(gradient)(x, x, x)
        assert ("dot_product_attention_bwd" in str(jaxpr)) == fuse
        assert costs.model_flops(jaxpr) == 6 * 2 * (2 * 3 * 64 * 64 * 8)


def xla_convolve(x, kernel, bias, relu):
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)


@pytest.mark.parametrize("convolve", [xla_convolve, images.convolve])
def test_a_convolution_and_its_gradients_cost_three_times_its_products(convolve):
    if convolve is images.convolve and cpu.missing():
        pytest.skip("the CPU kernel is not built")
    gradient = jax.grad(lambda x, kernel: convolve(x, kernel, None, False).sum(), (0, 1))
    jaxpr = jax.make_jaxpr(gradient)(jnp.ones((2, 8, 8, 3)), jnp.ones((3, 3, 3, 5)))
    assert costs.model_flops(jaxpr) == 3 * 2 * (2 * 8 * 8) * (9 * 3 * 5)


def test_a_profile_holds_the_steps_asked_for_across_phases(tmp_path):
    train(tmp_path, profile_steps=range(3, 6))
    (file,) = (tmp_path / "profile").rglob("*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(file)).planes
    events = [event for plane in planes for line in plane.lines for event in line.events]
    steps = [(x.name, dict(x.stats)["step_num"]) for x in events if x.name in ("first", "second")]
    assert steps == [("first", 3), ("first", 4), ("second", 5)]
    assert {"wait_for_data", "_Loop.validate", "_Loop.save"} <= {x.name for x in events}

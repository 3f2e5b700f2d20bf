import contextlib
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from srwm_smt import load_config
from srwm_smt.environments.recall import Recall
from srwm_smt.environments.suite import Suite
from srwm_smt.rl.collector import Collector


class Stamping:
    """A uniform policy whose logits say which parameters it had."""

    def __init__(self, before_step=lambda: None):
        self.before_step, self.steps = before_step, []

    def initial_state(self, params, count):
        return ()

    def __call__(self, params, frame, state):
        self.before_step()
        self.steps.append(len(frame.reward))
        return np.full((len(frame.reward), 4), params["version"], np.float32), state


def collector(policy, steps=9, **changes):
    config = load_config("rl/recall:smoke", changes)
    made = Collector(config, Suite(config.env), policy, np.random.SeedSequence(0), steps)
    return contextlib.closing(made)


def batches(made, count, pause=0.0):
    found = []
    for version in range(count):
        params = {"version": jnp.float32(version)}
        found.append(jax.device_get(made.next(params)))
        params["version"].delete()  # As the learner's step does.
        time.sleep(pause)
    return found


def actor_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("actor")]


@pytest.mark.parametrize("lag", [0, 2])
@pytest.mark.parametrize("envs", [4, 8, 12])
def test_the_lag_is_fixed_and_every_unroll_is_used_once(lag, envs):
    policy = Stamping()
    with collector(policy, **{"actors.lag": lag, "actors.envs": envs}) as made:
        found = batches(made, 9)
    line = jax.tree.map(lambda *parts: np.concatenate(parts), *found)
    first_needed_by = np.arange(72) // envs * envs // 8
    assert line.logits[:, 0, 0].tolist() == np.maximum(first_needed_by - lag, 0).tolist()
    assert (line.frames.elapsed[envs:, 0] == line.frames.elapsed[:-envs, -1]).all()
    assert sum(policy.steps) == 72 * 5
    assert not actor_threads()


def test_batches_do_not_depend_on_who_is_slow():
    def run(actor_pause, learner_pause):
        def wait():
            time.sleep(actor_pause * (threading.current_thread().name == "actor 0"))

        with collector(Stamping(wait)) as made:
            return batches(made, 9, learner_pause), made.metrics()["recall/return"]

    slow_actor, slow_learner = run(0.004, 0), run(0, 0.02)
    assert jax.tree.all(jax.tree.map(np.array_equal, slow_actor, slow_learner))


def test_actors_wait_for_a_slow_learner():
    policy = Stamping()
    with collector(policy, steps=1000) as made:
        batches(made, 1, pause=0.3)
        assert sum(policy.steps) <= 2 * 12 * 5


@pytest.mark.parametrize("method", ["reset", "step"])
def test_a_dead_actor_stops_the_run_with_its_error(method, monkeypatch):
    def fail(*_):
        raise OSError("the game crashed")

    monkeypatch.setattr(Recall, method, fail)
    with pytest.raises(OSError, match="the game crashed") as raised, collector(Stamping()) as made:
        batches(made, 2)
    assert raised.value.__notes__ == ["This stopped actor 0."]
    assert not actor_threads()


def test_a_silent_actor_stops_the_run():
    release = threading.Event()
    stuck = collector(Stamping(release.wait), **{"actors.timeout_seconds": 0.1})
    with pytest.raises(TimeoutError, match="actor 0 gave no unroll"), stuck as made:
        batches(made, 1)
    release.set()
    for thread in actor_threads():
        thread.join()

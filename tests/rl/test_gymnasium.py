"""Gymnasium's environments, and time limits."""

import gymnasium
import jax
import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError, load_config
from srwm_smt.environments import gym, pools
from srwm_smt.rl import impala
from srwm_smt.rl.actor import Actor
from srwm_smt.rl.experiment import RLExperiment
from srwm_smt.runs import methods, own_data


class Counter(gymnasium.Env):
    """Shows its step, and pays 5 for each. Action 2 ends it, and otherwise time does."""

    observation_space = gymnasium.spaces.Dict(step=gymnasium.spaces.Discrete(4))
    action_space = gymnasium.spaces.Discrete(2, start=1)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"step": 0}, {}

    def step(self, action):
        self.count += 1
        return {"step": self.count}, 5, action == 2, self.count == 3, {}


def test_copies_follow_gymnasium_and_show_the_chosen_entries():
    config = methods.resolve(load_config("rl/gymnasium", {"env.observed": "0,2"}))
    copies, own = gym.Copies(config.env, None, 2, seed=5), gymnasium.make("CartPole-v1")
    expected = [own.reset(seed=int(np.random.SeedSequence(5).generate_state(2)[1]))[0]]
    expected += [own.step(1)[0] for _ in range(3)]
    frames = [copies.reset(), *(copies.step(np.array([0, 1])) for _ in range(3))]
    np.testing.assert_array_equal([x.observation[1] for x in frames], np.array(expected)[:, ::2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.name": "Pendulum-v1"}, "discrete actions"),
        ({"env.name": "CartPol-v1"}, "cannot make 'CartPol-v1'"),
        ({"env.observed": "0,4"}, "numbers below 4"),
    ],
)
def test_an_environment_that_cannot_be_played_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        methods.resolve(load_config("rl/gymnasium", changes))


class Mission(gymnasium.spaces.Space):
    """As MiniGrid's."""

    def sample(self, *args, **options):
        return "get to the goal"


class Grid(Counter):
    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(0, 9, (2, 2, 3), np.uint8),
        mission=Mission(),
        more=gymnasium.spaces.Tuple(
            [gymnasium.spaces.Discrete(3, start=-1), gymnasium.spaces.MultiDiscrete([2, 3])]
        ),
    )

    def reset(self, *, seed=None, options=None):
        image = np.arange(12, dtype=np.uint8).reshape(2, 2, 3) % 10
        return {"image": image, "mission": "get to the goal", "more": (-1, np.array([1, 2]))}, {}

    def step(self, action):
        return self.reset()[0], 1, action == 2, False, {}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("run")
    with pytest.warns(UserWarning, match=r"Left out observation\['mission'\]"):
        return workdir, srwm_smt.train("rl/gymnasium:smoke", workdir, data=Grid)


def test_an_agent_reads_the_parts_that_are_numbers_of_a_raw_observation(trained):
    agent, (raw, _) = srwm_smt.load(trained[0]), Grid().reset()
    numbers = gymnasium.spaces.Dict({x: Grid.observation_space[x] for x in ("image", "more")})
    flat = gymnasium.spaces.flatten(numbers, raw)
    np.testing.assert_array_equal(*(agent.step([x], [0.0], [0])[0] for x in (raw, flat)))
    for wrong in (raw | {"more": (5, [0, 0])}, flat[1:], flat * np.nan):
        with pytest.raises(InputError):
            agent.step([wrong], [0.0], [0])


def test_an_agent_from_a_factory_opens_without_it(trained):
    workdir, run = trained
    assert srwm_smt.load(workdir, data=Grid).evaluate() == run.results
    alone, frame = srwm_smt.load(workdir), (np.eye(20)[:1], [0.0], [0])
    np.testing.assert_array_equal(alone.step(*frame)[0], run.step(*frame)[0])
    with pytest.raises(InputError, match="came from Python"):
        alone.evaluate()


def test_a_time_limit_is_worth_the_value_of_its_last_frame_and_an_end_nothing():
    config, _ = own_data.complete(load_config("rl/gymnasium:smoke"), Counter, {})
    experiment = RLExperiment(config, data=Counter)
    params, copies = experiment.initial_params, gym.Copies(config.env, Counter, 32, 0)
    unroll = Actor(copies, experiment.policy, np.random.default_rng(0)).play(params, 3).unroll
    timed_out = (unroll.actions == 0).all(1)
    assert 0 < timed_out.sum() < 32
    episode = np.eye(4, dtype=np.float32)[None], np.full((1, 4), 5.0), np.arange(4)[None]
    last_value = float(jax.jit(lambda p: experiment.model(p)(*episode))(params)[1][0, -1])
    expected = np.outer(timed_out, [0, 0, last_value])
    np.testing.assert_allclose(unroll.cut_values, expected, atol=1e-5)
    found = impala.terms(unroll.logits, np.zeros((32, 4)), unroll, discount=0.9, reward_scale=0.1)
    targets = 0.5 + 0.9 * expected[:, -1]
    np.testing.assert_allclose(found["value_loss"][:, -1], np.square(targets), atol=1e-5)


@pytest.mark.usefixtures("envpool")
def test_envpool_also_tells_a_time_limit_from_an_end():
    pool = pools.Pool("CartPole-v1", 1, 0, 1, max_episode_steps=2)
    pool.reset()
    pool.step(np.zeros(1, np.int32))
    assert pool.cut_short is None
    first = pool.step(np.zeros(1, np.int32))
    is_cut, last = pool.cut_short
    assert (is_cut.tolist(), last.elapsed.tolist(), first.elapsed.tolist()) == ([True], [2], [0])
    assert last.observation[0, 1] < -0.3 < first.observation[0, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_an_agent_learns_to_balance_the_pole(tmp_path):
    run = srwm_smt.train("rl/gymnasium", tmp_path, {"train.steps": 1000, "eval.episodes": 25})
    assert run.results["test/score"] > 150

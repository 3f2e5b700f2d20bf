import importlib
import sys

import numpy as np
import pytest

import srwm_smt
from srwm_smt import InputError, load_config
from srwm_smt.environments import pools, procgen
from srwm_smt.environments.interface import Environments, Frame, Joined
from srwm_smt.environments.recall import Recall
from srwm_smt.environments.suite import Suite
from srwm_smt.rl.evaluation import Evaluation, episode_returns
from srwm_smt.runs import methods


class Clocks(Environments):
    """Each pays 1 a step, through episodes of the given lengths in turn."""

    def __init__(self, *lengths):
        self.elapsed = [[t for n in own * 50 for t in range(n)] for own in lengths]

    def reset(self):
        self.time = -1
        return self.step(np.zeros(len(self.elapsed)))

    def step(self, actions):
        self.time += 1
        elapsed = np.array([own[self.time] for own in self.elapsed])
        return Frame(actions, np.ones(len(elapsed)), elapsed)


def test_short_episodes_are_not_favoured():
    def returns(episodes, most_steps=0):
        clocks = Clocks([1, 2], [9, 7])
        return episode_returns(clocks, lambda _: np.zeros(2), episodes, most_steps).tolist()

    assert returns(4) == [1, 2, 9, 7]
    assert returns(5) == [1, 2, 1, 9, 7]
    assert returns(4, most_steps=5) == [1, 2, 5]


def test_joined_environments_keep_their_places():
    joined = Joined([Clocks([1], [2]), Clocks([3])], [np.array([0, 2]), np.array([1])])
    joined.reset()
    joined.step(np.zeros(3))
    frame = joined.step(np.array([7, 8, 9]))
    assert frame.observation.tolist() == [7, 8, 9]
    assert frame.elapsed.tolist() == [0, 2, 0]


def test_recall_hides_its_cue_and_pays_only_for_naming_it():
    recall = Recall(64, seed=0, cues=4, least_delay=10, most_delay=12)
    frame, cue, asked_at = recall.reset(), np.zeros(64, int), set()
    knows = np.arange(64) % 2 == 0
    for _ in range(100):
        first, asks = frame.elapsed == 0, frame.observation[:, -1] == 1
        assert (frame.observation[:, :-1].sum(1) == first).all()
        cue = np.where(first, frame.observation.argmax(1), cue)
        asked_at |= set(frame.elapsed[asks].tolist())
        frame = recall.step(np.where(knows, cue, (cue + 1) % 4))
        assert (frame.reward == (asks & knows)).all()
        assert ((frame.elapsed == 0) == asks).all()
    assert asked_at == {11, 12, 13}


def test_blind_baselines_are_at_chance_on_recall():
    config = load_config("rl/recall", {"eval.episodes": 1600})
    metrics = Evaluation(Suite(config.env), config.eval, "test").baselines()
    assert metrics["recall/random_return"] == pytest.approx(0.25, abs=0.04)
    assert 0.25 <= metrics["recall/constant_return"] < 0.29
    assert metrics["recall/random_return_ci95"] == pytest.approx(1.96 * 0.433 / 40, rel=0.06)


@pytest.mark.parametrize(
    ("name", "returns", "score"),
    [
        ("easy", [9.0, 25.5, 1.8, 3.4, 3.0, 54.6], 20.1),
        ("easy", [4.3, 25.6, 1.4, 3.4, 3.2, 53.0], 16.5),
        ("memory", [6.2, 1.1, 3.3, 29.4], 38.7),
    ],
)
def test_the_papers_returns_give_its_scores(name, returns, score):
    env = load_config(f"rl/procgen_{name}:paper").env
    pairs = zip(env.games.split(","), returns, strict=True)
    scores = [procgen.score(game, env.mode, value) for game, value in pairs]
    assert np.mean(scores) == pytest.approx(score, abs=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"env.games": "bigfish,starpilt"}, "'starpilt'. Did you mean 'starpilot'"),
        ({"env.mode": "memory"}, "bigfish has no memory mode, only easy, hard. These have it: c"),
        ({"env.mode": "exploration", "env.games": "maze"}, "Unknown ProcGen mode"),
        ({"env.games": "maze,Maze"}, "each game once"),
        ({"env.games": " , "}, "each game once"),
        ({"env.levels": 1001}, "where the held-out levels start"),
        ({"actors.envs": 16}, "multiple of the 6 games"),
        ({"actors.threads": 5}, "multiple of actors.threads"),
        ({"core.dropout": 0.1}, "replays the actor's policy"),
        ({"train.optimizer": "sgd"}, "Unknown train.optimizer"),
    ],
)
def test_a_wrong_setting_is_refused_before_envpool_sees_it(changes, message, monkeypatch, tmp_path):
    monkeypatch.setattr(pools, "_envpool", lambda: pytest.fail("envpool was asked"))
    with pytest.raises(InputError, match=message):
        srwm_smt.train(load_config("rl/procgen_easy:smoke", changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_games_may_be_written_freely():
    config = load_config("rl/procgen_easy", {"env.games": " BigFish, maze,"})
    assert methods.resolve(config).env.games == "bigfish,maze"


def test_a_user_without_envpool_is_told_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(InputError, match=r'pip install "\.\[rl\]"'):
        pools.spec("MazeEasy-v0")


def test_a_user_without_qt_is_told_the_command(envpool, monkeypatch):
    # What envpool's own module is left with when Qt does not load.
    module = importlib.import_module("envpool.procgen")
    monkeypatch.delattr(module, "ProcgenEnvSpec")
    monkeypatch.setattr(module, "_PROCGEN_IMPORT_ERROR", ImportError("libQt5Gui.so.5"))
    with pytest.raises(InputError, match="apt-get install libqt5core5a libqt5gui5"):
        pools.spec("MazeEasy-v0")


def test_our_games_and_modes_are_envpools(envpool):
    ours = {procgen.task_name(x, mode) for x in procgen.GAMES for mode in procgen.modes(x)}
    endings = tuple(f"{mode.capitalize()}-v0" for mode in procgen.MODES)
    assert ours == {name for name in envpool.list_all_envs() if name.endswith(endings)}


def test_a_pool_is_envpools_own_game_without_the_wasted_step(envpool):
    options = {"num_levels": 200, "start_level": 1000, "channel_first": False}
    ours = pools.Pool("FruitbotEasy-v0", 3, 5, 1, **options)
    actions = np.random.default_rng(0).integers(15, size=(300, 3), dtype=np.int32)
    frames = [ours.reset(), *map(ours.step, actions)]
    raw = envpool.make("FruitbotEasy-v0", "gymnasium", num_envs=3, seed=5, **options)
    raw.reset()
    for i in range(3):
        episodes, only = 0, np.array([i], np.int32)
        for action, frame in zip(actions[:, i : i + 1], frames[1:], strict=True):
            seen, reward, terminated, truncated, info = raw.step(action, only)
            if ended := terminated[0] or truncated[0]:
                seen, episodes = raw.step(action, only)[0], episodes + 1
            assert (frame.reward[i], frame.elapsed[i] == 0) == (reward[0], ended)
            assert np.array_equal(frame.observation[i], seen[0])
            assert 1000 <= info["level_seed"][0] < 1200
        assert episodes


def test_each_split_has_its_own_levels_and_each_pool_its_own_seed(envpool):
    suite = Suite(load_config("rl/procgen_easy").env)
    ranges = {split: suite.level_ranges(split) for split in ("train", "valid", "test")}
    assert ranges["test"] == [(1000, 200), (1200, 200), (1400, 200)]
    assert (ranges["train"], ranges["valid"]) == ([(0, 200)], [(2000, 200)])

    def levels(seed):
        pool = suite.start(["maze"] * 8, (1200, 200), np.random.SeedSequence(seed))
        return pool._pool.reset()[1]["level_seed"].tolist()

    assert levels(0) == levels(0) != levels(1)
    assert all(1200 <= level < 1400 for level in levels(0))


@pytest.mark.parametrize(
    ("task", "shape", "actions"),
    [
        ("CartPole-v1", (4,), 2),
        ("FrozenLake-v1", (16,), 4),
        ("MiniGrid-Empty-5x5-v0", (4 + 147 + 96,), 7),
        ("Pong-v5", (84, 84, 4), 6),
        ("MazeExploration-v0", (64, 64, 3), 15),
    ],
)
def test_a_discrete_task_works_by_name(envpool, task, shape, actions):
    suite = Suite(load_config("rl/procgen_expert", {"env.name": task}).env)
    assert suite.spec == (shape, actions)
    pool = suite.start([task] * 2, (0, 0), np.random.SeedSequence(0))
    for frame in (pool.reset(), *(pool.step(np.ones(2, np.int32)) for _ in range(30))):
        assert frame.observation.shape == (2, *shape)
        assert frame.observation.dtype == (np.uint8 if len(shape) == 3 else np.float32)
        assert frame.observation.any()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("Cartpole-v1", "Did you mean 'CartPole-v1'"),
        ("BigfishMemory-v0", "Unknown environment"),
        ("Pendulum-v1", "must have discrete actions"),
        ("TicTacToe-v1", "several players"),
    ],
)
def test_other_tasks_are_refused(envpool, task, message):
    with pytest.raises(InputError, match=message):
        pools.spec(task)

"""The SRWM paper's ProcGen tables: cores, the reset ablation, memory games, and experts.

The paper's protocol is --size=paper --seeds=0,1,2: three runs on three test splits give nine
measurements of each entry.
"""

from typing import Any

from study import Row, Study, finished, launch, mean_and_spread

_CORES = {
    "Feedforward": {"core.name": "feedforward"},
    "LSTM": {"core.name": "lstm"},
    "Fake SR": {"core.name": "fake_sr"},
    "DeltaNet": {"core.name": "deltanet"},
    "SRWM": {"core.name": "srwm"},
    "SRWM, reset": {"core.name": "srwm", "model.reset_every": 50},
    "SR-DeltaNet": {"core.name": "sr_deltanet"},
}
_EASY = ("Feedforward", "LSTM", "Fake SR", "DeltaNet", "SRWM", "SRWM, reset")
_MEMORY, _EXPERTS = ("DeltaNet", "SR-DeltaNet"), ("Fake SR", "SRWM")
_EXPERT_GAMES = ("bigfish", "starpilot")
# Far shorter than the configs' own budgets, so that twelve agents fit in the hour.
_CPU_STEPS = 600
_CPU_EPISODES = {"eval.episodes": 10, "eval.valid_episodes": 10}


def train(
    study: Study, config: str, cores: tuple[str, ...], steps: int, game: str = ""
) -> dict[str, list[Row]]:
    """Each core's finished seeds."""
    overrides: dict[str, Any] = {"eval.baselines": False} | ({"env.games": game} if game else {})
    if study.size == "cpu":
        overrides |= _CPU_EPISODES | {"train.steps": steps, "train.eval_every": 0}
    if study.size == "smoke":
        cores = tuple(name for name in cores if name in ("SRWM", "SR-DeltaNet"))
    chosen = {name: _CORES[name] for name in cores}
    found = study.sweep(game or config, f"rl/procgen_{config}", overrides, over={"agent": chosen})
    return {name: finished(found, agent=name) for name in chosen}


def tested(trials: list[Row], metric: str) -> str:
    """Over seeds and the three test splits."""
    values = [trial[f"test/{metric}_{split}"] for trial in trials for split in (1, 2, 3)]
    return mean_and_spread(values, digits=1)


def core_rows(agents: dict[str, list[Row]]) -> list[Row]:
    rows = []
    for name, trials in agents.items():
        first = trials[0] if trials else {}
        games = [x.split("/")[1] for x in first if x.startswith("test/") and x.endswith("/return")]
        row = {"Core": name, "Parameters": first.get("parameters")}
        row["Train score"] = mean_and_spread([trial["train/score"] for trial in trials], digits=1)
        row["Test score"] = tested(trials, "score")
        rows.append(row | {game: tested(trials, f"{game}/return") for game in games})
    return rows


def run(study: Study) -> None:
    easy = train(study, "easy", _EASY, _CPU_STEPS)
    memory = train(study, "memory", _MEMORY, _CPU_STEPS)
    study.table("easy", core_rows(easy))
    study.table("memory", core_rows(memory))

    rows = []
    for game in _EXPERT_GAMES[:1] if study.size == "smoke" else _EXPERT_GAMES:
        # An expert sees as many frames of its game as the agent of six games did.
        for core, trials in train(study, "expert", _EXPERTS, _CPU_STEPS // 6, game).items():
            row = {"Game": game, "Core": core, "Expert": tested(trials, f"{game}/return")}
            rows.append(row | {"One agent": tested(easy[core], f"{game}/return")})
    study.table("experts", rows)

    with study.plot("scores", ["easy", "memory"]) as panels:
        for panel, agents in zip(panels.values(), (easy, memory), strict=True):
            for name, trials in agents.items():
                scores = [trial[f"test/score_{split}"] for trial in trials for split in (1, 2, 3)]
                panel.plot(scores, [name] * len(scores), "o", alpha=0.6)
            panel.set(xlabel="test score, by seed and split")


if __name__ == "__main__":
    launch(run)

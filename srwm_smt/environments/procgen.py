"""ProcGen's games, modes, level splits and scores (Cobbe et al., 2020). It needs no envpool."""

from typing import NamedTuple

from srwm_smt.errors import InputError, unknown_name

SPLIT_LEVELS = 200
FIRST_LEVELS = {"valid": (2000,), "test": (1000, 1200, 1400)}
"""Where each held-out range of `SPLIT_LEVELS` starts. Training levels start at 0."""

MODES = ("easy", "hard", "extreme", "memory")


class _Game(NamedTuple):
    easy: tuple[float, float]
    hard: tuple[float, float]
    more_modes: tuple[str, ...] = ()


# The returns that score 0 and 100.
GAMES = {
    "bigfish": _Game((1, 40), (0, 40)),
    "bossfight": _Game((0.5, 13), (0.5, 13)),
    "caveflyer": _Game((3.5, 12), (2, 13.4), ("memory",)),
    "chaser": _Game((0.5, 13), (0.5, 14.2), ("extreme",)),
    "climber": _Game((2, 12.6), (1, 12.6)),
    "coinrun": _Game((5, 10), (5, 10)),
    "dodgeball": _Game((1.5, 19), (1.5, 19), ("extreme", "memory")),
    "fruitbot": _Game((-1.5, 32.4), (-0.5, 27.2)),
    "heist": _Game((3.5, 10), (2, 10), ("memory",)),
    "jumper": _Game((3, 10), (1, 10), ("memory",)),
    "leaper": _Game((3, 10), (1.5, 10), ("extreme",)),
    "maze": _Game((5, 10), (4, 10), ("memory",)),
    "miner": _Game((1.5, 13), (1.5, 20), ("memory",)),
    "ninja": _Game((3.5, 10), (2, 10)),
    "plunder": _Game((4.5, 30), (3, 30)),
    "starpilot": _Game((2.5, 64), (1.5, 35), ("extreme",)),
}


def modes(game: str) -> tuple[str, ...]:
    """The game's distribution modes."""
    return "easy", "hard", *GAMES[game].more_modes


def task_name(game: str, mode: str) -> str:
    """envpool's name for a game in a mode. envpool itself would abort on a wrong pair."""
    if game not in GAMES:
        raise unknown_name("ProcGen game", game, GAMES)
    if mode not in MODES:
        raise unknown_name("ProcGen mode", mode, MODES)
    if mode not in modes(game):
        others = ", ".join(name for name in GAMES if mode in modes(name))
        raise InputError(
            f"{game} has no {mode} mode, only {', '.join(modes(game))}. These have it: {others}."
        )
    return f"{game.capitalize()}{mode.capitalize()}-v0"


def score(game: str, mode: str, mean_return: float) -> float:
    """100 (R − Rmin) / (Rmax − Rmin), unclipped. Every mode but easy has the hard constants."""
    least, most = GAMES[game].easy if mode == "easy" else GAMES[game].hard
    return 100 * (mean_return - least) / (most - least)

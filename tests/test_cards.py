"""Each kind of `:paper` config lowers, whole, for accelerators that this machine lacks."""

import numpy as np
import pytest

from srwm_smt import config, load_config
from srwm_smt.runs import methods, own_data
from srwm_smt.runs.rehearsal import Rehearsal
from srwm_smt.training import memory
from srwm_smt.training.checkpoints import Progress
from tests import cards
from tests.helpers import own_files

DATA = ("omniglot", "miniimagenet", "cifar100", "mnist", "tinystories")
# These lower the programs of the config that they are listed under, but for the sizes.
REPEATS = {
    "fewshot/features": ["fewshot/backbone"],
    "fewshot/miniimagenet": ["fewshot/fc100", "fewshot/miniimagenet_1shot"],
    "fewshot/miniimagenet_deltanet": [
        "fewshot/fc100_deltanet",
        "fewshot/miniimagenet_1shot_deltanet",
    ],
    "fewshot/omniglot": ["fewshot/omniglot_20way"],
    "fewshot/split_omniglot": ["fewshot/split_mnist"],
    "rl/procgen_easy": ["rl/procgen_expert"],
    "rl/recall": ["rl/gymnasium"],
    "smt/mnist": ["smt/sketchy"],
    "smt/needle": ["smt/copy", "smt/keys_values", "smt/modular", "smt/stack"],
    "smt/series": ["smt/etth1"],
    "smt/text": ["smt/shakespeare", "smt/tokens"],
}
DISTINCT = sorted(set(config.bundled()).difference(*REPEATS.values()))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        *(pytest.param(name, {}, id=name) for name in DISTINCT),
        pytest.param("smt/text", {"method": "bptt"}, id="smt/text by BPTT"),
    ],
)
def test_a_paper_config_lowers_for_each_card(
    name, changes, real_data, request, tmp_path, monkeypatch
):
    if "procgen" in name:
        request.getfixturevalue("envpool")
    monkeypatch.setattr(memory, "capacity", lambda: np.inf)  # This machine's says nothing.
    changes, data = own_files(name, tmp_path) | changes, None
    if name == "smt/sequences":
        data = [(np.full((4, 64), split), np.arange(4) % 2) for split in range(3)]
    resolved, data = own_data.complete(load_config(f"{name}:paper", changes), data, {})
    experiment = methods.experiment(resolved, real_data(*DATA), data)
    phases = [phase for phase in experiment.phases() if phase.steps]
    for kind in ("T4", "A100", "TPU"):  # An H100 takes the code of an A100, with looser limits.
        with cards.as_if(kind) as card:
            programs = Rehearsal(experiment, phases, Progress()).programs
            texts = {x.title: card.lower_traced(x.traced).as_text() for x in programs}
        assert {"The evaluation", *(f"A step of {x.name}" for x in phases)} < set(texts)
        step = texts[f"A step of {phases[-1].name}"]
        if resolved.core.name in ("srwm", "deltanet"):
            assert bool(cards.KERNEL_CALL.search(step)) == (kind != "T4"), kind
        if name == "smt/text" and resolved.method == "smt":
            for title in ("A step of smt", "The evaluation"):
                assert (cards.CUDNN_CALL in texts[title]) == (kind == "A100"), kind

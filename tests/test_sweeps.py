import csv
import json

import pytest

import srwm_smt
from srwm_smt import DivergenceError, InputError, cli, load_config
from srwm_smt.config import copied
from srwm_smt.run_folder import RunFolder
from srwm_smt.runs.preparing import prepare
from srwm_smt.sweeps import grid, launch
from tests.helpers import TINY

CONFIG = "formal/parity"
RATE = "bptt.learning_rate"


@pytest.fixture
def trained(monkeypatch):
    """Puts a formula in training's place, and lists the configs that it was given."""
    configs = []

    def train(config, workdir, data_dir):
        configs.append(config)
        folder, rate = RunFolder(workdir), config[RATE]
        folder.write_record(prepare(copied(config, {}), folder, workdir).record)
        if rate == 0.5 and config.seed:
            raise DivergenceError("Too fast.")
        (folder.checkpoints / "1").mkdir(parents=True, exist_ok=True)
        # Validation prefers a high rate, and the test set a low one.
        results = {"finished": not config.time_budget_seconds, "step": 1, "valid/loss": 1 - rate}
        results |= {"valid/accuracy": 1 - rate, "test/loss": rate + config.seed}
        folder.write("results.json", results | {"test/accuracy": 1 - config.seed / 2})

    monkeypatch.setattr(launch, "train", train)
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    return configs


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing takes most of a sweep's time here."""
    monkeypatch.setattr("srwm_smt.reports.plots.dots", lambda *_: "")


def table(folder):
    with (folder / "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


GRID = {"over": {"task.length": [8, 16]}, "tune": {RATE: [0.1, 0.2, 0.5]}, "seeds": [0, 1]}


@pytest.mark.usefixtures("no_plots")
def test_validation_picks_among_the_settings_that_never_diverged(trained, tmp_path):
    found = srwm_smt.sweep(CONFIG, tmp_path, **GRID, success=0.9)
    picked = [row for row in found.settings if row["picked"]]
    assert [(row["task.length"], row[RATE]) for row in picked] == [(8, 0.2), (16, 0.2)]
    figures = [picked[0][name] for name in ("test/loss", "test/loss_sd", "success_share")]
    assert figures == pytest.approx([0.7, 0.5**0.5, 0.5])
    assert [row["status"] for row in table(tmp_path)] == [*["finished"] * 5, "diverged"] * 2
    assert "0.7 ± 0.71" in found.report.read_text()
    # A field that follows another does so in each cell.
    assert [config.bptt.rollout for config in trained] == [8] * 6 + [16] * 6

    again = srwm_smt.sweep(CONFIG, tmp_path, **GRID, select="valid/accuracy")
    assert [row[RATE] for row in again.settings if row["picked"]] == [0.1, 0.1]
    assert [row["success_share"] for row in again.settings[:3]] == [1, 1, 0.5]
    assert len(trained) == 12


@pytest.mark.usefixtures("no_plots")
def test_shards_share_the_cells_and_new_values_add_to_them(trained, tmp_path, capsys):
    command = ["sweep", f"--config={CONFIG}", f"--workdir={tmp_path}", "--seeds=0,1"]
    cli.main([*command, f"--tune={RATE}=1e-1,2e-1", "--shard=1/3"])
    assert "Trials: 3 waiting, 1 finished" in capsys.readouterr().out
    assert "3 of 4 trials have not ended" in (tmp_path / "report.html").read_text()
    for shard in ("0/3", "2/3"):
        cli.main([*command, f"--tune={RATE}=1e-1,2e-1", f"--shard={shard}"])
    assert [row["status"] for row in table(tmp_path)] == ["finished"] * len(trained)
    cli.main([*command, f"--tune={RATE}=0.3,0.1,0.2"])
    assert [config[RATE] for config in trained[4:]] == [0.3, 0.3]


def test_a_cell_that_ran_out_of_time_goes_on_and_another_config_is_refused(trained, tmp_path):
    found = srwm_smt.sweep(load_config(CONFIG, {"time_budget_seconds": 1}), tmp_path)
    assert (found.cells[0]["status"], found.settings[0]["picked"]) == ("unfinished", False)
    assert srwm_smt.sweep(CONFIG, tmp_path).cells[0]["status"] == "finished"
    with pytest.raises(InputError, match=r"bptt\.steps was"):
        srwm_smt.sweep(load_config(CONFIG, {"bptt.steps": 7}), tmp_path)


def test_a_diverged_cell_is_tried_again_under_a_mended_config(trained, tmp_path):
    for rate, status in ((0.5, "diverged"), (0.1, "finished")):
        found = srwm_smt.sweep(load_config(CONFIG, {RATE: rate, "seed": 1}), tmp_path)
        assert found.cells[0]["status"] == status


@pytest.mark.filterwarnings("ignore:Glyph 13")
def test_a_users_text_stays_text(trained, tmp_path):
    labels = ["=1+1", "<b>$\\frac$", "../up", "a\rb", "A", "a", "x" * 300]
    found = srwm_smt.sweep(CONFIG, tmp_path, over={"note": {label: {} for label in labels}})
    assert [row["note"] for row in table(tmp_path)] == ["'=1+1", *labels[1:]]
    assert "<b>" not in found.report.read_text()
    assert len({folder.name.lower() for folder in (tmp_path / "cells").iterdir()}) == len(labels)


def test_a_cells_folder_names_its_place_in_any_order():
    axes = [("core.name", ["lstm"]), (RATE, ["1e-3"])]
    for over in (dict(axes), dict(axes[::-1])):
        (cell,) = grid.cells(load_config(CONFIG), over, {}, [3])
        assert cell.folder == "bptt.learning_rate=0.001,core.name=lstm,seed=3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"over": {"bptt.step": [1]}}, "Did you mean 'bptt.steps'"),
        ({"over": {"bptt.steps": [1, -1]}}, "bptt.steps must be"),
        ({"over": {"core.name": "lstm"}}, "must be a list"),
        ({"over": {RATE: []}}, "has no values"),
        ({"over": {RATE: ["1e-1", 0.1]}}, "twice"),
        ({"over": {"seed": [1]}}, "is an axis twice"),
        ({"over": {"x": {"a": {RATE: 1}}}, "tune": {RATE: [2]}}, "set by two axes"),
        ({"over": {"status": {"a": {}}}}, "is a column"),
        ({"select": "test/loss"}, "select must be a validation metric"),
        ({"shard": (2, 2)}, "got 2/2"),
    ],
)
def test_a_mistake_is_named_before_any_cell_trains(trained, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        srwm_smt.sweep(CONFIG, tmp_path / "sweep", **options)
    assert not (tmp_path / "sweep").exists()


def test_someone_elses_table_is_not_overwritten(trained, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="something other than a sweep"):
        srwm_smt.sweep(CONFIG, tmp_path)


@pytest.mark.slow
def test_a_real_sweep_outlives_a_diverged_cell(tmp_path):
    config = load_config(CONFIG, TINY | {"core.name": "lstm"})
    diverged, finished = srwm_smt.sweep(config, tmp_path, tune={RATE: [1e38, 1e-3]}).cells
    assert "Training diverged" in diverged["error"]
    results = json.loads((tmp_path / finished["folder"] / "results.json").read_text())
    assert float(table(tmp_path)[1]["test/loss"]) == results["test/loss"]

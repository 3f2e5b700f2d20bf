"""Forecasts the columns of your own CSV or Parquet table, by SMT then DMT.

    srwm-smt train --config=smt/series --config.task.path=load.csv --workdir=runs/load
    srwm-smt predict --workdir=runs/load --input=recent.csv --output=forecast.csv

docs/data.md describes the table, and docs/results.md has a measured example.
The `cpu` variant takes about 4 minutes.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    config = recipes.synthetic("series", length=12)
    config.dmt.start_share = config.smt.start_share = 1.0
    config.eval.update(batch_size=256, valid_sequences=2048, test_sequences=2048)
    if variant == "paper":
        return config

    recipes.shrink(config)
    config.model.update(encoder="one_pass", width=48, head_size=24, updater_layers=1)
    config.smt.update(steps=3000, learning_rate=2e-3, splits=0, future=2, eval_every=500)
    config.smt.dynamics_weight = 1.0
    config.smt.optimizer = config.dmt.optimizer = "muon"
    config.dmt.update(steps=1000, batch_size=64, learning_rate=5e-4, eval_every=200)
    config.bptt.steps = config.smt.get_oneway_ref("steps") + config.dmt.get_oneway_ref("steps")
    return recipes.smoke(config) if variant == "smoke" else config

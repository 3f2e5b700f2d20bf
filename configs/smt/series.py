"""Forecasts the columns of your own CSV or Parquet table.

    srwm-smt train --config=smt/series --config.task.path=load.csv --workdir=runs/load
    srwm-smt predict --workdir=runs/load --input=recent.csv --output=forecast.csv

docs/data.md describes the table, and docs/results.md has a measured example.
The `cpu` variant takes about 2 minutes on one core.
"""

from ml_collections import ConfigDict

from srwm_smt.smt import recipes


def get_config(variant: str) -> ConfigDict:
    if variant == "paper":
        config = recipes.synthetic("series", length=12)
        config.dmt.start_share = config.smt.start_share = 1.0
    else:
        config = recipes.stored("series", "cpu", window=12, length=12)
        # A series is mostly noise, which a larger or faster model learns by heart.
        config.model.update(width=64, ff_width=128)
        config.bptt.update(steps=2000, batch_size=64, learning_rate=2e-3, eval_every=200)
    config.eval.update(batch_size=256, valid_sequences=2048, test_sequences=2048)
    return recipes.smoke(config) if variant == "smoke" else config

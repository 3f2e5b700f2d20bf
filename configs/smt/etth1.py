"""All seven columns of ETTh1, 24 hours ahead from 96, with the splits of Zhou et al. (2021).

    srwm-smt data etth1
    srwm-smt train --config=smt/etth1 --workdir=runs/etth1

docs/results.md has the measured errors.
The `cpu` variant takes about 2 minutes on one core.
"""

from ml_collections import ConfigDict

from srwm_smt import load_config


def get_config(variant: str) -> ConfigDict:
    config = load_config(f"smt/series:{variant}")
    config.task.update(dataset="etth1", history=96, horizon=24, season=24)
    config.task.update(train_rows=8640, valid_rows=2880, test_rows=2880)
    return config

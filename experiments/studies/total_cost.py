"""What does SMT really cost? Retrieval against all FLOPs and seconds, teacher and DMT included.

BPTT trains the same RNN for as many FLOPs.
"""

import costs
from smt_cells import SMOKE, logged, stored_config
from study import Study, finished, launch, mean_and_spread, over_seeds

from srwm_smt import load_config

_CPU = {"model.head_size": 16, "smt.steps": 1000, "smt.batch_size": 32, "dmt.steps": 150}
_CPU |= {"smt.eval_every": 0, "dmt.eval_every": 50, "bptt.batch_size": 32}
_CPU |= {"eval.valid_sequences": 128, "eval.test_sequences": 512}
# (T, K): the horizon grows, and at its middle value the state does.
_POINTS = {"smoke": [(8, 2)], "cpu": [(8, 2), (16, 2), (32, 2), (16, 8)]}
_POINTS["paper"] = [(32, 16), (128, 16), (512, 16), (128, 4), (128, 64)]


def run(study: Study) -> None:
    points, rows = {f"T = {t}, K = {k}": (t, k) for t, k in _POINTS[study.size]}, []
    with study.plot("total_cost", points) as panels:
        for title, (length, tokens) in points.items():
            base = study.choose(smoke=SMOKE, cpu=_CPU, paper={})
            base = base | {"task.length": length, "model.memory_tokens": tokens}
            config = load_config(f"smt/needle:{study.size}", base)
            budget = costs.until(config, config.smt.steps + config.dmt.steps).flops
            steps = max(budget // costs.of_step(config, "bptt").flops, 1)
            base |= {"bptt.steps": steps, "bptt.eval_every": steps // 8}
            over = {"method": ["smt", "bptt"]}
            found = study.sweep(f"{length}_{tokens}", "smt/needle", base, over=over)
            for colour, method in enumerate(over["method"]):
                cells = finished(found, method=method)
                row = {"Point": title, "Method": method, "GFLOPs": round(budget / 1e9)}
                row["Seconds"] = mean_and_spread([x["train_seconds"] for x in cells], 0)
                rows.append(row | {x: over_seeds(cells, f"test/{x}") for x in ("accuracy", "loss")})
                for cell in cells:
                    config, log = stored_config(cell), logged(cell)
                    spent = [costs.until(config, line["step"]).flops / 1e9 for line in log]
                    label = method if cell is cells[0] else ""
                    accuracy = [line["valid/accuracy"] for line in log]
                    panels[title].plot(spent, accuracy, f"C{colour}.-", label=label)
            panels[title].set(xlabel="GFLOPs", ylabel="validation accuracy", ylim=(0, 1.02))
    study.table("total_cost", rows)


if __name__ == "__main__":
    launch(run)

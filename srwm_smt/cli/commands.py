"""The commands. Figures and samples go to standard output, and progress to standard error."""

import collections
import re
from pathlib import Path

from absl import flags

import srwm_smt
from srwm_smt import doctor
from srwm_smt.cli.allocator import keep_freed_memory
from srwm_smt.cli.parsing import Arguments, Command
from srwm_smt.errors import InputError
from srwm_smt.run_folder import RunFolder, to_json
from srwm_smt.storage import absolute

_DATA_DIR_HELP = "Where data sets are. By default SRWM_SMT_DATA_DIR, else the cache folder."


def _required(arguments: Arguments, name: str) -> str:
    if not arguments.flags[name].value:
        raise InputError(f"--{name} is required. {arguments.flags[name].help}")
    return str(arguments.flags[name].value)


def _define_config(values: flags.FlagValues, folder: str) -> None:
    text = "A Python file, or a name from `srwm-smt configs`. Add :smoke, :cpu (the default) or "
    flags.DEFINE_string("config", None, text + ":paper to choose the size.", flag_values=values)
    flags.DEFINE_string("workdir", None, f"The {folder} folder to write.", flag_values=values)
    flags.DEFINE_string("data_dir", None, _DATA_DIR_HELP, flag_values=values)


def _define_train(values: flags.FlagValues) -> None:
    _define_config(values, "run")
    text = "Train on many hosts, which JAX detects on Cloud TPU and under Slurm."
    flags.DEFINE_bool("distributed", False, text, flag_values=values)
    text = "HOST:PORT of the first host. This and the next two imply --distributed."
    flags.DEFINE_string("coordinator", None, text, flag_values=values)
    flags.DEFINE_integer("host_count", None, "How many processes train.", 1, flag_values=values)
    flags.DEFINE_integer("host_index", None, "Which this is, from 0.", 0, flag_values=values)
    text = "Seconds after which a silent host ends the others."
    flags.DEFINE_integer("host_timeout", 100, text, 1, flag_values=values)


def _train(arguments: Arguments) -> None:
    given = arguments.flags
    name, workdir = _required(arguments, "config"), _required(arguments, "workdir")
    from srwm_smt.cli import cores  # Not for every command: these load JAX.
    from srwm_smt.training import hosts

    place = given.coordinator, given.host_count, given.host_index
    if given.distributed or any(x is not None for x in place):
        hosts.join(*place, given.host_timeout)  # Before a config file can start JAX's backend.
    config = srwm_smt.load_config(name, arguments.overrides)
    cores.use_all([config])
    run = srwm_smt.train(config, workdir, data_dir=given.data_dir)
    if hosts.is_lead():
        print(to_json(run.results, indent=2))
        print(f"Report: {absolute(RunFolder.at(workdir).report)}")


def _define_sweep(values: flags.FlagValues) -> None:
    _define_config(values, "sweep")
    for name, purpose in (("over", "compare"), ("tune", "pick the best of")):
        text = f"FIELD=A,B,C: values to {purpose}."
        flags.DEFINE_multi_string(name, [], text, flag_values=values)
    flags.DEFINE_list("seeds", "", "By default the config's own.", flag_values=values)
    flags.DEFINE_string(
        "select",
        "",
        "The figure that picks: by default valid/loss, or valid/score.",
        flag_values=values,
    )
    flags.DEFINE_float(
        "success",
        0,
        "The test/accuracy, or test/score / 100, that a seed must reach.",
        flag_values=values,
    )
    flags.DEFINE_string(
        "shard", "0/1", "I/N: train every N-th cell from the I-th.", flag_values=values
    )


def _axes(texts: list[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in texts:
        name, equals, values = text.removeprefix("config.").partition("=")
        if not equals:
            raise InputError(f"An axis is FIELD=A,B,C, got {text!r}.")
        axes.setdefault(name, []).extend(flags.ListParser().parse(values))
    return axes


def _sweep(arguments: Arguments) -> None:
    given = arguments.flags
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", given.shard)):
        raise InputError(f"--shard is INDEX/COUNT, such as 0/4, got {given.shard!r}.")
    from srwm_smt.cli import cores  # Not for every command: these load JAX.
    from srwm_smt.sweeps import grid

    config = srwm_smt.load_config(_required(arguments, "config"), arguments.overrides)
    over, tune = _axes(given.over), _axes(given.tune)
    cores.use_all(cell.config(config) for cell in grid.cells(config, over, tune, [0]))
    found = srwm_smt.sweep(
        config,
        _required(arguments, "workdir"),
        over=over,
        tune=tune,
        seeds=given.seeds,
        select=given.select,
        success=given.success,
        shard=(int(shard[1]), int(shard[2])),
        data_dir=given.data_dir,
    )
    counts = collections.Counter(cell["status"] for cell in found.cells)
    print("Cells:", ", ".join(f"{count} {status}" for status, count in counts.items()))
    print(f"Report: {absolute(found.report)}")


def _define_run(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "A run folder, or an exported file.", flag_values=values)
    flags.DEFINE_string(
        "config", None, "The run's config file, if that registers a part.", flag_values=values
    )
    flags.DEFINE_string("data_dir", None, _DATA_DIR_HELP, flag_values=values)


def _load(arguments: Arguments) -> "srwm_smt.Run":
    from srwm_smt.cli import cores  # Not for every command: these load JAX.
    from srwm_smt.runs.run import stored_config

    workdir = _required(arguments, "workdir")
    if arguments.flags.config:
        srwm_smt.load_config(arguments.flags.config)
    cores.use_all([stored_config(workdir)])  # As in training, so that sums round alike.
    return srwm_smt.load(workdir, data_dir=arguments.flags.data_dir)


def _evaluate(arguments: Arguments) -> None:
    print(to_json(_load(arguments).evaluate(), indent=2))


def _define_export(values: flags.FlagValues) -> None:
    _define_run(values)
    flags.DEFINE_string("output", None, "The .safetensors file to write.", flag_values=values)


def _export(arguments: Arguments) -> None:
    output = _required(arguments, "output")
    _load(arguments).export(output)
    print(f"Weights: {absolute(output)}")


def _configs(arguments: Arguments) -> None:
    from srwm_smt import config as configs  # Not for every command: it loads ml_collections.

    names = [name for name in (arguments.flags.config, *arguments.words) if name]
    if not names and arguments.overrides:
        raise InputError("Name the config that these overrides are for.")
    for name in names:
        from srwm_smt.runs import methods  # Not for the list: it loads JAX.

        config = methods.resolve(configs.load_config(name, arguments.overrides))
        print(to_json(config.to_dict(), indent=2))
    if not names:
        for name, file in configs.bundled().items():
            print("{:36}{:>9}  {}".format(name, *configs.described(file)))
        print(
            "\nTimes are of the default variant, :cpu, on two cores. :smoke takes under a minute."
        )


def _define_configs(values: flags.FlagValues) -> None:
    flags.DEFINE_string("config", None, "A config to print as JSON.", flag_values=values)


def _define_sample(values: flags.FlagValues) -> None:
    _define_run(values)
    flags.DEFINE_string(
        "prompt", "", "Text, numbers, or the file of an image to complete.", flag_values=values
    )
    flags.DEFINE_string("output", "", "The PNG to write, for a run on images.", flag_values=values)
    flags.DEFINE_integer("length", 400, "Tokens to generate.", flag_values=values)
    flags.DEFINE_float(
        "temperature", None, "0 is greedy. By default 0.8, or 1 for images.", flag_values=values
    )
    flags.DEFINE_integer("top_k", 0, "Keep the k likeliest tokens; 0, all.", flag_values=values)
    flags.DEFINE_integer("seed", 0, "The random seed.", flag_values=values)


def _sample(arguments: Arguments) -> None:
    given, run = arguments.flags, _load(arguments)
    drawing = {"top_k": given.top_k, "seed": given.seed}
    drawing |= {} if given.temperature is None else {"temperature": given.temperature}
    if not given.output:
        print(run.sample(given.prompt, length=given.length, **drawing))
        return
    path = Path(given.output).expanduser()
    if path.suffix.lower() != ".png" or path.resolve() == Path(given.prompt).expanduser().resolve():
        raise InputError(f"--output must end in .png, and not be the prompt, got {path}.")
    run.draw(given.prompt or None, **drawing).save(path)
    print(f"Images: {path.resolve()}")


def _define_report(values: flags.FlagValues) -> None:
    flags.DEFINE_string("workdir", None, "One more run folder.", flag_values=values)
    flags.DEFINE_string(
        "output",
        None,
        "The page to write. By default report.html: in the run's folder, or for several runs in "
        "the current folder.",
        flag_values=values,
    )


def _report(arguments: Arguments) -> None:
    folders = [folder for folder in (arguments.flags.workdir, *arguments.words) if folder]
    print(f"Report: {absolute(srwm_smt.report(folders, arguments.flags.output))}")


def _define_data(values: flags.FlagValues) -> None:
    flags.DEFINE_string("data_dir", None, _DATA_DIR_HELP, flag_values=values)
    flags.DEFINE_string(
        "mirror", "", "A URL to fetch the files from, in the publisher's place.", flag_values=values
    )


def _data(arguments: Arguments) -> None:
    from srwm_smt.data import published  # Not for every command.

    if not arguments.words:
        raise InputError(f"Name a data set: {', '.join(published.PUBLICATIONS)} or tfds:NAME.")
    for name in arguments.words:
        srwm_smt.prepare_data(
            name, data_dir=arguments.flags.data_dir, mirror=arguments.flags.mirror
        )


def _define_bench(values: flags.FlagValues) -> None:
    flags.DEFINE_list("operators", "srwm,delta_rule", "Which to time.", flag_values=values)
    flags.DEFINE_list(
        "shapes",
        "",
        "Sizes as BxTxHxd, such as 8x1024x16x16. By default the papers' and long sequences.",
        flag_values=values,
    )
    flags.DEFINE_integer("rounds", 3, "Rounds of timing.", lower_bound=1, flag_values=values)
    flags.DEFINE_string(
        "json", None, "Also write JSON to this file; with -, print it alone.", flag_values=values
    )


def _bench(arguments: Arguments) -> None:
    from srwm_smt.bench import suite, table  # Not for every command: it loads JAX.

    keep_freed_memory()
    given = arguments.flags
    path = Path(given.json).expanduser() if given.json not in (None, "", "-") else None
    if path and (path.is_dir() or not path.parent.is_dir()):
        raise InputError(f"--json must name a file in a folder that exists, got {path}.")
    rows = suite.run(given.operators, [suite.parse_shape(x) for x in given.shapes], given.rounds)
    machine = suite.machine()
    record = to_json({"machine": machine, "rows": rows}, indent=2)
    heading = "{device}, JAX {jax}. Ratios are to `scan`, errors to float64.".format(**machine)
    print(record if given.json == "-" else f"{heading}\n\n{table(rows)}")
    if path:
        path.write_text(record + "\n", encoding="utf-8")


def _define_doctor(values: flags.FlagValues) -> None:
    flags.DEFINE_list(
        "only", list(doctor.GROUPS), "The groups of checks to run.", flag_values=values
    )
    flags.DEFINE_bool(
        "json", False, "Print JSON, with each failure's traceback.", flag_values=values
    )


def _doctor(arguments: Arguments) -> None:
    keep_freed_memory()
    rows = doctor.examine(arguments.flags.only)
    record = {"passed": doctor.passed(rows), "checks": rows}
    print(to_json(record, indent=2) if arguments.flags.json else doctor.table(rows))
    if not record["passed"]:
        raise SystemExit(1)


COMMANDS = {
    "configs": Command(
        "Lists the bundled configs, or prints one with every field resolved.",
        "[NAME] [--config.FIELD=VALUE ...]",
        _define_configs,
        _configs,
        takes_overrides=True,
        takes_words=True,
    ),
    "train": Command(
        "Trains a config, or resumes it, and writes results and a report.",
        "--config=NAME --workdir=DIR [--config.FIELD=VALUE ...]",
        _define_train,
        _train,
        takes_overrides=True,
    ),
    "sweep": Command(
        "Trains a config over values and seeds, and writes a table and a report.",
        "--config=NAME --workdir=DIR [--over=FIELD=A,B ...] [--tune=FIELD=A,B ...] [--seeds=0,1]",
        _define_sweep,
        _sweep,
        takes_overrides=True,
    ),
    "eval": Command(
        "Evaluates a run's checkpoint and prints the figures as JSON.",
        "--workdir=DIR",
        _define_run,
        _evaluate,
    ),
    "sample": Command(
        "Prints a prompt and what the trained RNN makes follow it, or draws images.",
        "--workdir=DIR [--prompt=TEXT] [--output=FILE.png]",
        _define_sample,
        _sample,
    ),
    "export": Command(
        "Writes a run's weights and config as one file, which `eval` and `sample` also open.",
        "--workdir=DIR --output=FILE.safetensors",
        _define_export,
        _export,
    ),
    "report": Command(
        "Writes one HTML page about a run, or comparing several.",
        "DIR [DIR ...]",
        _define_report,
        _report,
        takes_words=True,
    ),
    "data": Command(
        "Downloads a data set, or says which file to put where, and checks it.",
        "omniglot|miniimagenet|fc100|mnist|sketchy|tinystories|tfds:NAME ...",
        _define_data,
        _data,
        takes_words=True,
    ),
    "bench": Command(
        "Times every implementation of the operators that this machine can run.",
        "[--shapes=BxTxHxd,...] [--json=FILE]",
        _define_bench,
        _bench,
    ),
    "doctor": Command(
        "Checks that this machine can train, and prints a table for a bug report.",
        "[--only=GROUP,...] [--json]",
        _define_doctor,
        _doctor,
    ),
}

"""The commands. Results and samples go to standard output, and progress to standard error.

Modules that are slow to import, such as those that load JAX, are imported where they are used.
"""

import collections
import functools
import re
from pathlib import Path
from typing import Any

from absl import flags

import srwm_smt
from srwm_smt import doctor
from srwm_smt.allocator import keep_freed_memory
from srwm_smt.cli.parsing import Arguments, Command, Flag
from srwm_smt.errors import InputError
from srwm_smt.run_folder import RunFolder, to_json
from srwm_smt.storage import absolute, check_replaceable, write_csv

_COUNT = functools.partial(flags.DEFINE_integer, lower_bound=1)
_INDEX = functools.partial(flags.DEFINE_integer, lower_bound=0)
_DATA_DIR = Flag("data_dir", "Where data sets are. By default SRWM_SMT_DATA_DIR, else the cache.")
_CONFIG = Flag(
    "config",
    "A Python file, or a name from `srwm-smt configs`. Add :smoke, :cpu (the default) or :paper "
    "to choose the size.",
    required=True,
)
_RUN = [
    Flag("workdir", "A run folder, or an exported file.", required=True),
    Flag("config", "The run's config file, if that registers a part."),
    _DATA_DIR,
]


def _as_begun(config: Any, workdir: str) -> Any:
    """The stored config of a run that resumes, since it keeps its batch sizes, or else `config`."""
    folder = RunFolder.at(workdir)
    return folder.read_record().config if folder.saved_steps() else config


def _train(arguments: Arguments) -> None:
    given = arguments.flags
    from srwm_smt.cli import cores
    from srwm_smt.training import hosts

    place = given.coordinator, given.host_count, given.host_index
    if given.distributed or any(x is not None for x in place):
        hosts.join(*place, given.host_timeout)  # Before a config file can start JAX's backend.
    config = srwm_smt.load_config(given.config, arguments.overrides)
    cores.use_all([_as_begun(config, given.workdir)])
    run = srwm_smt.train(config, given.workdir, data_dir=given.data_dir)
    if hosts.is_lead():
        print(to_json(run.results, indent=2))
        print(f"Report: {absolute(RunFolder.at(given.workdir).report)}")


def _axes(texts: list[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for text in texts:
        name, equals, values = text.removeprefix("config.").partition("=")
        if not equals:
            raise InputError(f"--over and --tune must be FIELD=A,B,C, got {text!r}.")
        axes.setdefault(name, []).extend(flags.ListParser().parse(values))
    return axes


def _sweep(arguments: Arguments) -> None:
    given = arguments.flags
    if not (shard := re.fullmatch(r"(\d+)/(\d+)", given.shard)):
        raise InputError(f"--shard must be INDEX/COUNT, such as 0/4, got {given.shard!r}.")
    from srwm_smt.cli import cores
    from srwm_smt.sweeps import grid

    config = srwm_smt.load_config(given.config, arguments.overrides)
    over, tune = _axes(given.over), _axes(given.tune)
    cells = grid.cells(config, over, tune, given.seeds or [config.seed])
    cores.use_all(_as_begun(x.config(config), f"{given.workdir}/cells/{x.folder}") for x in cells)
    found = srwm_smt.sweep(
        config,
        given.workdir,
        over=over,
        tune=tune,
        seeds=given.seeds,
        select=given.select,
        success=given.success,
        shard=(int(shard[1]), int(shard[2])),
        data_dir=given.data_dir,
    )
    counts = collections.Counter(cell["status"] for cell in found.cells)
    print("Trials:", ", ".join(f"{count} {status}" for status, count in counts.items()))
    print(f"Report: {absolute(found.report)}")


def _load(arguments: Arguments) -> "srwm_smt.Run":
    from srwm_smt.cli import cores
    from srwm_smt.runs import saved

    workdir = arguments.flags.workdir
    if arguments.flags.config:
        srwm_smt.load_config(arguments.flags.config)
    # As in training, so that sums round alike.
    cores.use_all([saved.read_record(workdir).config])
    return srwm_smt.load(workdir, data_dir=arguments.flags.data_dir, overrides=arguments.overrides)


def _evaluate(arguments: Arguments) -> None:
    print(to_json(_load(arguments).evaluate(), indent=2))


def _export(arguments: Arguments) -> None:
    _load(arguments).export(arguments.flags.output)
    print(f"Weights: {absolute(arguments.flags.output)}")


def _predict(arguments: Arguments) -> None:
    from srwm_smt.tasks import fields_of
    from srwm_smt.tasks.series import as_rows

    given, run = arguments.flags, _load(arguments)
    if not fields_of(run.config.get("task", {})).predicts_from_tables:
        raise InputError(
            f"`predict` is for a run on a table. For {given.workdir}, use Run.predict."
        )
    output = absolute(given.output)
    if output.suffix.lower() != ".csv" or output == absolute(given.input):
        raise InputError(f"--output must end in .csv, and not be the input, got {given.output}.")
    check_replaceable(output, "a forecast", rb"[^\n]*_low\"?,[^\n]*_high\"?\r?\n")
    write_csv(output, as_rows(run.predict(given.input, coverage=given.coverage), run.config.task))
    print(f"Forecast: {output}")


def _configs(arguments: Arguments) -> None:
    from srwm_smt import config as configs

    names = [name for name in (arguments.flags.config, *arguments.words) if name]
    if not names and arguments.overrides:
        raise InputError("Name the config that these overrides are for.")
    for name in names:
        from srwm_smt import fields
        from srwm_smt.runs import methods

        config = methods.resolve(configs.load_config(name, arguments.overrides), needs_data=False)
        if not arguments.flags.describe:
            print(to_json(config.to_dict(), indent=2))
            continue
        for field, info in fields.declared(methods.schema(config)).items():
            print(f"{field} = {config[field]!r}\n    {fields.described(info)}")
    if not names:
        for name, file in configs.bundled().items():
            print("{:36}{:>9}  {}".format(name, *configs.described(file)))
        print(
            "\nTimes are of the default variant, :cpu, on two cores. :smoke takes under a minute."
        )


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
    check_replaceable(path, "a picture", rb"\x89PNG")
    run.draw(given.prompt or None, **drawing).save(path)
    print(f"Images: {path.resolve()}")


def _report(arguments: Arguments) -> None:
    folders = [folder for folder in (arguments.flags.workdir, *arguments.words) if folder]
    print(f"Report: {absolute(srwm_smt.report(folders, arguments.flags.output))}")


def _data(arguments: Arguments) -> None:
    from srwm_smt.data import published

    if not arguments.words:
        raise InputError(f"Name a data set: {', '.join(published.PUBLICATIONS)} or tfds:NAME.")
    for name in arguments.words:
        srwm_smt.prepare_data(
            name, data_dir=arguments.flags.data_dir, mirror=arguments.flags.mirror
        )


def _bench(arguments: Arguments) -> None:
    from srwm_smt.bench import cores, plots, suite, table
    from srwm_smt.nn.cores import CORES

    keep_freed_memory()
    given = arguments.flags
    path = Path(given.json).expanduser() if given.json not in (None, "", "-") else None
    picture = Path(given.plot).expanduser() if given.plot else None
    for flag, file in (("json", path), ("plot", picture)):
        if file and (file.is_dir() or not file.parent.is_dir()):
            raise InputError(f"--{flag} must name a file in a folder that exists, got {file}.")
    if picture and picture.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--plot must name a .png, .svg or .pdf file, got {picture}.")
    if path:
        check_replaceable(path, "a benchmark", rb'\{\s*"machine"')
    if picture:
        check_replaceable(picture, "a plot", rb".*Matplotlib")
    shapes = [suite.parse_shape(x) for x in given.shapes]
    names = _CORES * (not given["operators"].present) if given.cores is None else given.cores
    for name in names:
        CORES.check(name)
    rows = suite.run(given.operators, shapes, given.rounds)
    layers = cores.run(names, shapes, given.rounds) if names else []
    machine = suite.machine()
    record = to_json({"machine": machine, "rows": rows, "cores": layers}, indent=2)
    heading = "{device}, JAX {jax}. Ratios are to `scan`, errors to float64.".format(**machine)
    text = "\n\n".join([heading, *map(table, filter(None, (rows, layers)))])
    print(record if given.json == "-" else text)
    if path:
        path.write_text(record + "\n", encoding="utf-8")
    if picture:
        plots.plot(rows, "{device}, JAX {jax}".format(**machine), picture)


def _doctor(arguments: Arguments) -> None:
    keep_freed_memory()
    rows = doctor.examine(arguments.flags.only)
    record = {"passed": doctor.passed(rows), "checks": rows}
    print(to_json(record, indent=2) if arguments.flags.json else doctor.table(rows))
    if not record["passed"]:
        raise SystemExit(1)


_OPERATORS = ["srwm", "delta_rule", "gated_delta_rule", "channel_gated_delta_rule"]
_CORES = ["srwm", "gated_deltanet"]

COMMANDS = {
    "configs": Command(
        "Lists the bundled configs, or prints one with every field resolved.",
        "[NAME] [--config.FIELD=VALUE ...]",
        _configs,
        [
            Flag("config", "A config to print as JSON."),
            Flag("describe", "Print each field's meaning and limits in place of JSON.", False),
        ],
        takes_overrides=True,
        takes_words=True,
    ),
    "train": Command(
        "Trains a config, or resumes it, and writes results and a report.",
        "--config=NAME --workdir=DIR [--config.FIELD=VALUE ...]",
        _train,
        [
            _CONFIG,
            Flag("workdir", "The run folder to write.", required=True),
            _DATA_DIR,
            Flag("distributed", "Train on the hosts of a Cloud TPU or Slurm job.", False),
            Flag("coordinator", "HOST:PORT of host 0. This and the next two imply --distributed."),
            Flag("host_count", "How many processes train.", None, _COUNT),
            Flag("host_index", "This process's index, from 0.", None, _INDEX),
            Flag("host_timeout", "Seconds until a silent host stops the others.", 100, _COUNT),
        ],
        takes_overrides=True,
    ),
    "sweep": Command(
        "Trains a config over values and seeds, and writes a table and a report.",
        "--config=NAME --workdir=DIR [--over=FIELD=A,B ...] [--tune=FIELD=A,B ...] [--seeds=0,1]",
        _sweep,
        [
            _CONFIG,
            Flag("workdir", "The sweep folder to write.", required=True),
            _DATA_DIR,
            Flag("over", "FIELD=A,B,C: values to compare.", [], flags.DEFINE_multi_string),
            Flag("tune", "FIELD=A,B,C: values to pick the best of.", [], flags.DEFINE_multi_string),
            Flag("seeds", "By default the config's own.", []),
            Flag("select", "The metric to pick by: by default valid/loss, or valid/score.", ""),
            Flag("success", "The test/accuracy, or test/score / 100, that a seed must reach.", 0.0),
            Flag("shard", "I/N: train every N-th trial from the I-th.", "0/1"),
        ],
        takes_overrides=True,
    ),
    "eval": Command(
        "Evaluates a run's checkpoint and prints the metrics as JSON.",
        "--workdir=DIR [--config.FIELD=VALUE ...]",
        _evaluate,
        _RUN,
        takes_overrides=True,
    ),
    "predict": Command(
        "Forecasts the rows that follow a table's, with intervals.",
        "--workdir=DIR --input=recent.csv --output=forecast.csv",
        _predict,
        [
            *_RUN,
            Flag("input", "A table of recent rows, with the columns of training.", required=True),
            Flag("output", "The CSV file to write.", required=True),
            Flag("coverage", "The probability that an interval should hold the truth.", 0.9),
        ],
        takes_overrides=True,
    ),
    "sample": Command(
        "Prints a prompt and the trained RNN's continuation, or draws images.",
        "--workdir=DIR [--prompt=TEXT] [--output=FILE.png]",
        _sample,
        [
            *_RUN,
            Flag("prompt", "Text, numbers, or the file of an image to complete.", ""),
            Flag("output", "The PNG to write, for a run on images.", ""),
            Flag("length", "Tokens to generate.", 400),
            Flag(
                "temperature",
                "0 is greedy. By default 0.8, or 1 for images.",
                None,
                flags.DEFINE_float,
            ),
            Flag("top_k", "Keep the k likeliest tokens; 0 keeps all.", 0),
            Flag("seed", "The random seed.", 0),
        ],
    ),
    "export": Command(
        "Writes a run's weights and config as one file, which `eval` and `sample` also open.",
        "--workdir=DIR --output=FILE.safetensors",
        _export,
        [*_RUN, Flag("output", "The .safetensors file to write.", required=True)],
    ),
    "report": Command(
        "Writes one HTML page about a run, or comparing several.",
        "DIR [DIR ...]",
        _report,
        [
            Flag("workdir", "One more run folder."),
            Flag(
                "output",
                "The page to write. By default DIR/report.html, or ./report.html for several runs.",
            ),
        ],
        takes_words=True,
    ),
    "data": Command(
        "Downloads a data set, or says which file to put where, and checks it.",
        "omniglot|miniimagenet|fc100|mnist|sketchy|tinystories|etth1|tfds:NAME ...",
        _data,
        [_DATA_DIR, Flag("mirror", "A URL that serves the publisher's files.", "")],
        takes_words=True,
    ),
    "bench": Command(
        "Times every implementation of the operators that this machine can run, and whole cores.",
        "[--shapes=BxTxHxd,...] [--json=FILE] [--plot=FILE]",
        _bench,
        [
            Flag("operators", "Which to time.", _OPERATORS),
            Flag(
                "cores",
                "Which to time whole. Without --operators, the default is srwm,gated_deltanet.",
                None,
                flags.DEFINE_list,
            ),
            Flag("shapes", "BxTxHxd, as in 8x1024x16x16. By default the papers' and longer.", []),
            Flag("plot", "A .png, .svg or .pdf file for a plot of the ratios."),
            Flag("rounds", "Rounds of timing.", 3, _COUNT),
            Flag("json", "Also write JSON to this file; with -, print it alone."),
        ],
    ),
    "doctor": Command(
        "Checks that this machine can train, and prints a table for a bug report.",
        "[--only=GROUP,...] [--json]",
        _doctor,
        [
            Flag("only", "The groups of checks to run.", list(doctor.GROUPS)),
            Flag("json", "Print JSON, with each failure's traceback.", False),
        ],
    ),
}

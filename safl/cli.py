"""The `safl` command."""

import argparse
import math
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from safl.errors import SaflError
from safl.files import resource


def main(arguments: list[str] | None = None) -> int:
    # argparse leaves over the words that follow an option, as in `--out DIR key=value`.
    parsed, more_words = _parser().parse_known_args(arguments)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        if option := next((word for word in more_words if word.startswith("-")), None):
            raise SaflError(f"Unknown option {option}. Give settings as key=value; see --help.")
        parsed.words += more_words
        parsed.command(parsed)
    except (SaflError, OSError) as error:
        print(f"safl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print(f"\nsafl: stopped. {parsed.after_interrupt}", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="safl", description="Semi-asynchronous federated learning."
    )
    commands = parser.add_subparsers(required=True, metavar="{run,reproduce,verify}")

    run = commands.add_parser("run", help="run one experiment")
    run.set_defaults(command=_run, after_interrupt="The same command goes on from the last round.")
    run.add_argument(
        "words", nargs="*", metavar="[FILE.yaml] key=value", help="see docs/settings.md"
    )
    run.add_argument("--out", type=Path, help="folder for the tables and the model (in safl-runs)")
    run.add_argument("--overwrite", action="store_true", help="replace a run in that folder")
    run.add_argument("--ray-address", help="HOST:PORT of an existing Ray cluster")

    redo = commands.add_parser("reproduce", help="regenerate the figures and tables")
    redo.set_defaults(
        command=_reproduce, after_interrupt="Finished runs are stored; run again to go on."
    )
    redo.add_argument(
        "words", nargs="*", metavar="NOTEBOOK | parameter=value", help="by default, every notebook"
    )
    redo.add_argument("--profile", choices=["quick", "paper"], default="quick")
    redo.add_argument("--out", help="folder for the results (figures/PROFILE)")
    redo.add_argument("--store", help="folder of finished runs (data/runs/PROFILE)")
    redo.add_argument("--device", help="train missing runs there, such as cuda")
    redo.add_argument("--workers", type=_count, help="processes that train; on a GPU, try 8")
    runs = redo.add_mutually_exclusive_group()
    runs.add_argument("--fresh", action="store_true", help="retrain stored runs")
    runs.add_argument(
        "--stored-only", action="store_true", help="draw what is stored; train nothing"
    )

    verify = commands.add_parser("verify", help="retrain a random stored run, and compare it")
    verify.set_defaults(command=_verify, after_interrupt="The store is unchanged.")
    verify.add_argument("words", nargs="*", metavar="STUDY", help="by default, any study")
    verify.add_argument("--store", help="folder of finished runs (data/runs/paper)")
    verify.add_argument("--draw", type=_count, help="repeats the choice of an earlier call")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number from 1, not {text!r}")
    return int(text)


def _run(parsed: argparse.Namespace) -> None:
    from safl.experiments.cost import expected_tasks
    from safl.experiments.settings_input import experiment_from
    from safl.runs.progress import progress
    from safl.runs.runner import run

    sys.path.append(str(Path.cwd()))  # for the user's own modules
    experiment = experiment_from(parsed.words)
    parsed.out = parsed.out or Path("safl-runs", f"run-{experiment.digest()}")
    rounds = math.ceil(expected_tasks(experiment) / experiment.degree)
    with progress("Running", min(rounds, experiment.likely_rounds), delay=1) as bar:
        options = {"overwrite": parsed.overwrite, "ray_address": parsed.ray_address}
        result = run(
            experiment, out=parsed.out, on_round=lambda _: bar.update(bar.n < bar.total), **options
        )
        bar.n = bar.total
    print(f"{len(result.rounds)} rounds ({result.stop_reason}); data: {result.data_title}.")
    for last in result.rounds.tail(1).itertuples():
        learnt = (
            "" if math.isnan(last.loss) else f", loss {last.loss:.4f}, accuracy {last.accuracy:.2%}"
        )
        print(f"{last.time:.1f} s on the {result.provenance['clock']} clock{learnt}.")
    print(f"Results are in {parsed.out}")
    if result.has_failed:
        outcomes = result.updates["outcome"].value_counts().to_dict()
        raise SaflError(f"The run did not train to its end. Its tasks' outcomes: {outcomes}.")


def _reproduce(parsed: argparse.Namespace) -> None:
    _of_the_notebooks("reproduce").command(parsed)


def _verify(parsed: argparse.Namespace) -> None:
    _of_the_notebooks("verify").command(parsed)


def _of_the_notebooks(module: str) -> ModuleType:
    """The library knows no paper, so these commands lie beside the notebooks."""
    sys.path[:0] = [str(resource("notebooks"))]
    sys.path.append(str(Path.cwd()))  # as in a notebook's kernel
    return import_module(f"paper.{module}")

"""Runs the notebooks with papermill."""

import argparse
import logging
import os
import sys
import time
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import nbformat
import papermill

from paper.options import Options
from paper.results_folder import ResultsFolder
from safl.errors import SaflError, unknown
from safl.experiments.settings_input import key_values
from safl.files import resource
from safl.runs.dispatch import check_device

_SHARING_NO_RUNS = ("heterogeneity", "safa", "leaderboard")
TRAINING = ("convergence", "non_iid", "scalability", *_SHARING_NO_RUNS)
UNTRAINED = ("tour", "fairness", "staleness", "your_fleet")
WALL_CLOCK = ("scheduler_overhead", "fidelity")
NOTEBOOKS = (*UNTRAINED, *TRAINING, *WALL_CLOCK)


def command(parsed: argparse.Namespace) -> None:
    names = [word.lower().replace("-", "_") for word in parsed.words if "=" not in word]
    pairs = key_values([word for word in parsed.words if "=" in word])
    parameters = {key.replace("-", "_"): value for key, value in pairs}
    since = time.time() if parsed.fresh else 0
    options = Options(
        parsed.out, parsed.store, since, parsed.stored_only, parsed.device, parsed.workers
    )
    out = reproduce(parsed.profile, options, names, parameters)
    print(f"\nFigures, tables and executed notebooks are in {out}; start with claims.md.")
    if parsed.profile == "quick":
        print("For paper scale, from the runs stored in a clone: make reproduce PROFILE=paper")


def reproduce(profile: str, options: Options, names: list[str], parameters: dict[str, Any]) -> Path:
    """Run the named notebooks, or all. Returns the folder with their results."""
    for name in names:
        if name not in NOTEBOOKS:
            raise unknown("notebook", name, NOTEBOOKS)
    sources = {name: resource("notebooks") / f"{name}.ipynb" for name in names or NOTEBOOKS}
    declared = {name: set(papermill.inspect_notebook(path)) for name, path in sources.items()}
    known = set().union(*declared.values()) - {"profile"}
    for name in parameters.keys() - known:  # papermill would only warn
        raise unknown("notebook parameter", name, known)
    # An injected cell would overrule a reader's edits, so the notebooks' own is not injected.
    parameters = parameters | ({} if profile == "paper" else {"profile": profile})

    out = options.out_folder(profile).resolve()
    folder = ResultsFolder(out)
    for name in ("claims.json", "claims.md", *(f"notebooks/{each}.ipynb" for each in sources)):
        folder.refuse_if_taken(name)
    check_device(options.device)
    given = {n: {k: v for k, v in parameters.items() if k in declared[n]} for n in sources}
    if len(sources) > 1 and parameters.keys() - {"profile"}:
        for name, source in sources.items():
            _check(source, given[name])
    for talkative in ("papermill", "asyncio"):  # the latter prints a traceback after Ctrl-C
        logging.getLogger(talkative).setLevel(logging.CRITICAL)

    def run_each(group: tuple[str, ...], aloud: bool = True) -> None:
        for name in filter(sources.__contains__, group):
            started = time.monotonic()
            if aloud:
                print(f"{name} ...", flush=True)
            executed = _execute(sources[name], given[name], aloud)
            folder.write(f"notebooks/{name}.ipynb", executed)
            done = f"{name}: done in {time.monotonic() - started:.0f} s"
            print(f"\r{done:79}", flush=True)  # over any progress bar

    # A training notebook leaves a core free while it starts and draws, and the others fill that.
    # Wall-clock ones have the machine to themselves.
    only_draws = profile == "paper" and not (parameters or options.fresh_since)
    quiet = UNTRAINED + _SHARING_NO_RUNS * (only_draws and options.store_folder(profile).exists())
    loud = tuple(name for name in TRAINING if name not in quiet)
    # A wheel's notebooks import `paper` from where they were installed.
    paths = [str(resource("notebooks")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    with replace(options, out=str(out), is_command=True).in_environment():
        if sources.keys().isdisjoint(loud):
            run_each(quiet)
        else:
            with ThreadPool(1) as pool:
                beside = pool.apply_async(run_each, (quiet, False))
                run_each(loud)
                beside.get()
        run_each(WALL_CLOCK)
    return out


def _check(source: Path, parameters: dict[str, Any]) -> None:
    """Runs the cells tagged `plan` here, so that a bad parameter stops all before any training."""
    names: dict[str, Any] = {}
    try:
        for cell in nbformat.read(source, 4).cells:
            if tags := {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
                exec(cell.source, names)
                names |= parameters if "parameters" in tags else {}
    except SaflError as error:
        raise SaflError(f"{source.stem}: {error}") from None


def _execute(source: Path, parameters: dict[str, Any], aloud: bool) -> str:
    try:
        notebook = papermill.execute_notebook(
            source,
            None,
            parameters,
            kernel_name="python3",
            progress_bar=False,
            stderr_file=sys.stderr if aloud else None,
            request_save_on_cell_execute=False,
            extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
        )
    except papermill.PapermillExecutionError as error:
        if error.ename in ("SaflError", "NewerFormatError"):
            raise SaflError(f"{source.stem}: {error.evalue}") from None
        if error.ename == "KeyboardInterrupt":  # Ctrl-C is passed on to the kernel
            raise KeyboardInterrupt from None
        raise
    # Without timings and progress bars, the same results give the same file.
    notebook.metadata.pop("papermill")
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.get("tags") else {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return nbformat.writes(notebook) + "\n"

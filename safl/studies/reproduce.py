"""Runs the notebooks with papermill."""

import logging
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill

from safl.errors import SaflError, unknown
from safl.files import resource
from safl.runs.dispatch import check_device
from safl.studies.options import Options
from safl.studies.results_folder import ResultsFolder

_SHARING_NO_RUNS = ("heterogeneity", "safa", "leaderboard")
TRAINING = ("convergence", "non_iid", "scalability", *_SHARING_NO_RUNS)
UNTRAINED = ("tour", "fairness", "staleness", "your_fleet")
WALL_CLOCK = ("scheduler_overhead", "fidelity")
NOTEBOOKS = (*UNTRAINED, *TRAINING, *WALL_CLOCK)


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
        with replace(options, out=str(out), only_check=True).in_environment():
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
    with (
        TemporaryDirectory(prefix="safl-") as rehearsals,
        replace(options, out=str(out), rehearsals=rehearsals).in_environment(),
    ):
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
    """Runs its first cells here, so that a bad parameter stops the command before any training."""
    from safl.studies.study import Checked

    own, *cells = (
        cell.source for cell in nbformat.read(source, 4).cells if cell.cell_type == "code"
    )
    names: dict[str, Any] = {}
    try:
        exec(own, names)
        with suppress(Checked):
            exec("\n".join(cells), names | parameters)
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

"""Runs the notebooks with papermill."""

import logging
import sys
import time
from dataclasses import replace
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill

from safl.errors import SaflError, unknown
from safl.files import resource
from safl.studies.options import Options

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
    (out / "notebooks").mkdir(parents=True, exist_ok=True)
    for talkative in ("papermill", "asyncio"):  # the latter prints a traceback after Ctrl-C
        logging.getLogger(talkative).setLevel(logging.CRITICAL)

    def run_each(group: tuple[str, ...], aloud: bool = True) -> None:
        for name in filter(sources.__contains__, group):
            started = time.monotonic()
            if aloud:
                print(f"{name} ...", flush=True)
            given = {key: value for key, value in parameters.items() if key in declared[name]}
            _execute(sources[name], out / "notebooks" / f"{name}.ipynb", given, aloud)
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


def _execute(source: Path, target: Path, parameters: dict[str, Any], aloud: bool) -> None:
    try:
        notebook = papermill.execute_notebook(
            source,
            target,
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
    nbformat.write(notebook, target)

"""Runs the notebooks with papermill."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import nbformat
import papermill
from joblib import Parallel, delayed

from paper.options import Options, variable_set
from paper.results_folder import ResultsFolder
from safl.errors import SaflError, unknown
from safl.experiments.settings_input import key_values
from safl.files import resource
from safl.runs.dispatch import check_device

TRAINING = (
    *("convergence", "non_iid", "scalability", "differences"),
    *("heterogeneity", "safa", "leaderboard", "your_method", "your_app", "niid_bench"),
)
UNTRAINED = ("tour", "fairness", "staleness", "your_fleet")
WALL_CLOCK = ("scheduler_overhead", "fidelity")
NOTEBOOKS = (*UNTRAINED, *TRAINING, *WALL_CLOCK)

_SIGNPOST = "notebooks/paper.py"
_SIGNPOST_TEXT = """\
# Lets the notebooks in this folder import `paper`, the helpers that come with safl.
from safl.files import resource

__path__ = [str(resource("notebooks/paper"))]
"""

Parameters = dict[str, Any]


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


def reproduce(profile: str, options: Options, names: list[str], parameters: Parameters) -> Path:
    """Run the named notebooks, or all. Returns the folder with their results."""
    # None keeps a notebook's own value.
    given = {
        name: {key: value for key, value in own.items() if value is not None}
        for name, own in _by_notebook(names or NOTEBOOKS, parameters).items()
    }
    is_changed = any(given.values())
    if profile != "paper":  # an injected cell would overrule a reader's edits of the saved copy
        given = {name: own | {"profile": profile} for name, own in given.items()}
    folder = ResultsFolder(options.out_folder(profile).resolve())
    for file in ("claims.json", "claims.md", _SIGNPOST, *map(_saved, given)):
        folder.refuse_if_taken(file)
    check_device(options.device)
    if is_changed and len(given) > 1:
        for name, own in given.items():
            _check(name, own)
    folder.write(_SIGNPOST, _SIGNPOST_TEXT)
    for talkative in ("papermill", "asyncio"):  # the latter prints a traceback after Ctrl-C
        logging.getLogger(talkative).setLevel(logging.CRITICAL)

    # A training notebook leaves a core free while it starts and draws, and the others fill that.
    # Wall-clock ones have the machine to themselves, unless their runs are stored.
    only_draws = profile == "paper" and not (is_changed or options.fresh_since)
    only_draws = only_draws and options.store_folder(profile).exists()
    lanes = (
        [[name] for name in (*TRAINING, *UNTRAINED, *WALL_CLOCK)]
        if only_draws
        else [TRAINING, UNTRAINED]
    )
    together = list(filter(None, ({n: given.pop(n) for n in lane if n in given} for lane in lanes)))
    paths = filter(None, [str(resource("notebooks")), os.environ.get("PYTHONPATH")])
    with (
        variable_set("PYTHONPATH", os.pathsep.join(paths)),  # kernels import `paper` from there
        replace(options, out=str(folder.path), is_command=True).in_environment(),
    ):
        Parallel(2 if len(together) > 1 else 1, prefer="threads")(
            delayed(_run_each)(lane, folder, aloud=lane is together[0]) for lane in together
        )
        _run_each(given, folder, aloud=True)
    return folder.path


def _by_notebook(names: Sequence[str], parameters: Parameters) -> dict[str, Parameters]:
    """Each notebook gets the parameters that it declares."""
    for name in names:
        if name not in NOTEBOOKS:
            raise unknown("notebook", name, NOTEBOOKS)
    declared = {name: set(papermill.inspect_notebook(_source(name))) for name in names}
    known = set().union(*declared.values()) - {"profile"}
    for key in parameters.keys() - known:  # papermill would only warn
        raise unknown("notebook parameter", key, known)
    return {
        name: {key: value for key, value in parameters.items() if key in keys}
        for name, keys in declared.items()
    }


def _source(name: str) -> Path:
    return resource("notebooks") / f"{name}.ipynb"


def _saved(name: str) -> str:
    return f"notebooks/{name}.ipynb"


def _check(name: str, parameters: Parameters) -> None:
    """Runs the cells tagged `plan` here, so that a bad parameter stops all before any training."""
    variables: dict[str, Any] = {"__name__": "__main__"}
    try:
        for cell in nbformat.read(_source(name), 4).cells:
            if tags := {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
                exec(cell.source, variables)
                variables |= parameters if "parameters" in tags else {}
    except SaflError as error:
        raise SaflError(f"{name}: {error}") from None


def _run_each(notebooks: dict[str, Parameters], folder: ResultsFolder, aloud: bool) -> None:
    """Only those that run `aloud` show their progress bars."""
    for name, parameters in notebooks.items():
        started = time.monotonic()
        if aloud:
            print(f"{name} ...", flush=True)
        folder.write(_saved(name), _execute(_source(name), parameters, aloud))
        done = f"{name}: done in {time.monotonic() - started:.0f} s"
        print(f"\r{done:79}", flush=True)  # over any progress bar


def _execute(source: Path, parameters: Parameters, aloud: bool) -> str:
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

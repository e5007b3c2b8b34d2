"""A run's folder while it is under way: claimed, resumed, and finished."""

import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safl.errors import SaflError
from safl.experiments.assembly import Work, play_virtually
from safl.experiments.experiment import Experiment
from safl.files import claim
from safl.learning.data import Data
from safl.server import checkpoint
from safl.server.tables import SemiAsyncResult
from safl.store.fingerprint import Fingerprint, fingerprint, what_changed
from safl.store.record import FILES, RUNNING, Run, provenance, read_about, refuse_others_files

_REHEARSED_ROUNDS = 50
_REPLACED = ".replaced"  # the run that is being overwritten, until its successor is whole


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    with claim(folder) as is_ours:
        if not is_ours:
            raise SaflError(f"Another run is writing to {folder}. Wait, or choose another folder.")
        yield


def fingerprint_to_resume(experiment: Experiment) -> Fingerprint:
    return fingerprint(experiment, _rehearsal_of_own_strategy(experiment))


def begin_in(
    folder: Path,
    experiment: Experiment,
    data: Data | None,
    overwrite: bool = False,
    current: Fingerprint | None = None,
) -> None:
    """Leave in `folder` either nothing of another run, or a checkpoint that leads to this one."""
    refuse_others_files(folder)
    current = current or fingerprint_to_resume(experiment)
    if not overwrite and (obstacle := _obstacle(folder, experiment, data, current)):
        raise SaflError(f"{folder} {obstacle}. Choose another folder, or add --overwrite.")
    if overwrite:
        _set_aside(folder)
    origin = provenance(experiment, data) | {"fingerprint": current}
    begun = Run(experiment=experiment, provenance=origin, stop_reason=RUNNING)
    if (folder / checkpoint.FILE).exists():
        so_far = Run.load(folder)
        begun.rounds, begun.updates = so_far.rounds, so_far.updates
    begun.save(folder)


def finish_in(folder: Path, run: Run) -> None:
    """A virtual run keeps its checkpoint, from which it can be extended."""
    run.provenance["fingerprint"] = read_about(folder).get("fingerprint")
    run.save(folder)
    if run.experiment.runtime != "virtual":
        (folder / checkpoint.FILE).unlink(missing_ok=True)
    if not run.has_failed:
        shutil.rmtree(folder / _REPLACED, ignore_errors=True)


def _set_aside(folder: Path) -> None:
    """Of several that were never succeeded, the first is kept."""
    aside = folder / _REPLACED
    files = [folder / name for name in (checkpoint.FILE, *FILES) if (folder / name).exists()]
    for file in sorted(files, key=lambda file: file.name == "run.json"):
        aside.mkdir(exist_ok=True)
        if (aside / "run.json").exists():
            file.unlink()
        else:
            file.replace(aside / file.name)


def _rehearsal_of_own_strategy(experiment: Experiment) -> SemiAsyncResult | None:
    """A user may have edited it since the checkpoint. Its length is fixed, as a run's may grow."""
    if experiment.is_built_in:
        return None
    short = experiment.replace(num_server_rounds=_REHEARSED_ROUNDS, max_seconds=None)
    return play_virtually(Work(short))


def _obstacle(
    folder: Path, experiment: Experiment, data: Data | None, current: Fingerprint
) -> str | None:
    taken = [name for name in (*FILES, checkpoint.FILE) if (folder / name).exists()]
    if not taken:
        return None
    is_finished = read_about(folder)["stop_reason"] != RUNNING
    if not is_finished and checkpoint.FILE not in taken:  # stopped before its first round ended
        return None
    held = Run.load(folder)
    can_go_on = held.provenance.get("fingerprint") and _extends(experiment, held.experiment)
    if is_finished and (held.experiment == experiment or not can_go_on):
        return f"already has {taken[0]}"
    if not _extends(experiment, held.experiment):
        return "holds a stopped run with other settings"
    reason = what_changed(experiment, held.provenance, current, data)
    return reason and f"holds a run that cannot go on: {reason}"


def _extends(longer: Experiment, shorter: Experiment) -> bool:
    """Whether they are the same, or on the virtual clock differ only in a later end."""
    ends = {name: getattr(shorter, name) for name in ("num_server_rounds", "max_seconds")}
    return longer == shorter or (
        longer.runtime == "virtual"
        and longer.replace(**ends) == shorter
        and all(
            (getattr(longer, name) or math.inf) >= (end or math.inf) for name, end in ends.items()
        )
    )

"""A run's folder while it is under way: claimed, resumed, and finished."""

from pathlib import Path

from safl.errors import SaflError
from safl.experiment import Experiment
from safl.learning.data import Data
from safl.runs.fingerprint import fingerprint, what_changed
from safl.runs.record import FILES, RUNNING, Run, provenance, read_about
from safl.server import checkpoint


def begin_in(
    folder: Path, experiment: Experiment, data: Data | None, overwrite: bool = False
) -> None:
    """Leave in `folder` either nothing of another run, or this one's checkpoint."""
    current = fingerprint(experiment, schedule=None)
    if not overwrite and (obstacle := _obstacle(folder, experiment, data, current)):
        raise SaflError(f"{folder} {obstacle}. Choose another folder, or add --overwrite.")
    if overwrite:
        for name in (checkpoint.FILE, *FILES):
            (folder / name).unlink(missing_ok=True)
    if not (folder / checkpoint.FILE).exists():
        origin = provenance(experiment, data) | {"fingerprint": current}
        Run(experiment=experiment, provenance=origin, stop_reason=RUNNING).save(folder)


def finish_in(folder: Path, run: Run) -> None:
    run.save(folder)
    (folder / checkpoint.FILE).unlink(missing_ok=True)


def _obstacle(
    folder: Path, experiment: Experiment, data: Data | None, current: dict[str, object]
) -> str | None:
    taken = [name for name in (*FILES, checkpoint.FILE) if (folder / name).exists()]
    if not taken:
        return None
    if "run.json" not in taken or read_about(folder)["stop_reason"] != RUNNING:
        return f"already has {taken[0]}"
    if checkpoint.FILE not in taken:  # stopped before its first round ended
        return None
    stopped = Run.load(folder)
    if stopped.experiment != experiment:
        return "holds a stopped run with other settings"
    reason = what_changed(stopped.provenance, current, data)
    return reason and f"holds a stopped run that cannot go on: {reason}"

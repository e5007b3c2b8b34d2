"""A folder of finished runs, found again by their settings."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safl.errors import SaflError
from safl.experiment import Experiment, kebab
from safl.files import atomic_folder
from safl.learning.data import Data, data_at_hand, slug
from safl.own_code import short_name
from safl.runs.fingerprint import what_changed
from safl.runs.folder import begin_in
from safl.runs.record import NewerFormatError, Run

_DEFAULTS = {kebab(name): field.default for name, field in Experiment.model_fields.items()}
_DEFAULTS |= {"fleet-seconds": None, "staleness-decay": "constant"}


def settings_digest(experiment: Experiment) -> str:
    """Defaults are left out, so a setting that a later release adds moves no stored run."""
    chosen = {key: value for key, value in experiment.settings().items() if value != _DEFAULTS[key]}
    return hashlib.sha256(json.dumps(chosen, sort_keys=True).encode()).hexdigest()[:10]


@dataclass(frozen=True)
class Store:
    """Runs that finished before `fresh_since` (a Unix time) are trained again.

    So are outdated ones, unless they are `precious`: then they stop the sweep instead.
    """

    root: Path
    fresh_since: float = 0.0
    precious: bool = False

    def folder(self, experiment: Experiment) -> Path:
        words = [
            slug(experiment.dataset_name),
            slug(short_name(experiment.name)).lower(),
            f"n{experiment.num_clients}",
            f"m{experiment.degree}",
            f"slow{experiment.number_slow}",
            f"run{experiment.run_id}",
        ]
        return self.root / "-".join([*words, settings_digest(experiment)])

    def find(
        self, experiment: Experiment, fingerprint: dict[str, Any], data: Data | None = None
    ) -> Run | None:
        """The stored run, if there is one and it is what would be computed today."""
        folder = self.folder(experiment)
        if not folder.is_dir():
            return None
        try:
            run = Run.load(folder)
        except NewerFormatError:
            raise
        except SaflError as error:
            return self._outdated(folder, f"it is damaged ({error.__cause__})")
        if run.provenance["finished_at"] < self.fresh_since:
            return None
        if experiment.runtime != "virtual" and run.has_failed:  # another try may go better
            return None
        if run.experiment != experiment:
            return self._outdated(folder, "a default setting has changed")
        reason = what_changed(run.provenance, fingerprint, data or self.data_to_check(experiment))
        return self._outdated(folder, reason) if reason else run

    def data_to_check(self, experiment: Experiment) -> Data | None:
        """A download that other work has left in the cache does not outdate precious runs."""
        name = experiment.dataset_name
        return data_at_hand(name, downloaded=not self.precious) if experiment.train else None

    def save(self, run: Run) -> None:
        with atomic_folder(self.folder(run.experiment), replace=True) as draft:
            run.save(draft)
        self.end(run.experiment)

    def begin(self, experiment: Experiment, data: Data | None) -> Path:
        """A folder for the run's checkpoint, with that of a stopped attempt if it is current."""
        folder = self._unfinished(experiment)
        try:
            begin_in(folder, experiment, data)
        except SaflError:
            begin_in(folder, experiment, data, overwrite=True)
        return folder

    def end(self, experiment: Experiment) -> None:
        shutil.rmtree(self._unfinished(experiment), ignore_errors=True)

    def _unfinished(self, experiment: Experiment) -> Path:
        return self.root.resolve() / f".{self.folder(experiment).name}"

    def _outdated(self, folder: Path, reason: str) -> Run | None:
        self.refuse_if_precious(folder, reason)
        return None

    def refuse_if_precious(self, path: Path, reason: str) -> None:
        if self.precious and not self.fresh_since:
            raise SaflError(
                f"The stored run {path} is outdated: {reason}. Delete that to retrain it, or "
                "retrain all with FRESH=1 (safl reproduce --fresh), which can take hours."
            )

"""A folder of finished runs, found again by their settings. docs/results.md has its layout."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safl.errors import SaflError
from safl.experiments.cost import Missing
from safl.experiments.experiment import PLAIN_DEFAULTS, Experiment
from safl.files import atomic_folder, claim
from safl.learning.data import Data, data_at_hand, slug
from safl.own_code import short_name
from safl.store import outcome_file
from safl.store.fingerprint import Fingerprint, what_changed
from safl.store.folder import begin_in
from safl.store.outcome_file import Outcome, Place
from safl.store.record import NewerFormatError, Run


@dataclass(frozen=True)
class Store:
    """It keeps a run whole, or as the outcome that a study makes of it, and judges both alike.

    Runs that finished before `fresh_since` (a Unix time) are trained again. So are outdated ones,
    unless they are `precious`: then they stop the sweep instead.

    `may_train` is asked before missing runs are trained. If it says no, a sweep gives only the
    stored ones. They are trained by so many `workers`, and on `device` whatever their settings say.
    """

    root: Path
    fresh_since: float = 0.0
    precious: bool = False
    may_train: Callable[[Missing], bool] = lambda missing: True
    device: str | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "root", Path(self.root))

    @staticmethod
    def at(store: Store | Path | str | None) -> Store | None:
        return Store(Path(store)) if isinstance(store, str | Path) else store

    def placed(self, experiment: Experiment) -> Experiment:
        moves = self.device and experiment.train
        return experiment.replace(device=self.device) if moves else experiment

    def folder(self, experiment: Experiment) -> Path:
        words = [
            slug(experiment.dataset_name),
            slug(short_name(experiment.name or "own")).lower(),
            f"n{experiment.num_clients}",
            f"m{experiment.degree}",
            f"slow{experiment.number_slow}",
            f"run{experiment.run_id}",
        ]
        return self.root / "-".join([*words, experiment.digest()])

    def find(
        self, experiment: Experiment, fingerprint: Fingerprint, data: Data | None = None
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
            self._refuse_if_precious(folder, f"it is damaged ({error.__cause__})", fingerprint)
            return None
        if experiment.runtime != "virtual" and run.has_failed:  # another try may go better
            return None
        settings, run.experiment = run.experiment.settings(), experiment.as_recorded()
        is_current = self._judge(folder, settings, run.provenance, experiment, fingerprint, data)
        return run if is_current else None

    def find_outcome(
        self, place: Place, experiment: Experiment, fingerprint: Fingerprint, data: Data | None
    ) -> Outcome | None:
        path = self.root / place.file
        if not (found := outcome_file.read(path).get(place.key)):
            return None
        if found.fault:
            self._refuse_if_precious(path, found.fault, fingerprint)
            return None
        settings = found.settings or experiment.settings()  # in format 1, its key stands for them
        is_current = self._judge(path, settings, found.provenance, experiment, fingerprint, data)
        return found if is_current else None

    def save(self, run: Run) -> None:
        with atomic_folder(self.folder(run.experiment), replace=True) as draft:
            run.save(draft)

    def save_outcome(self, place: Place, outcome: Outcome) -> None:
        outcome_file.add(self.root / place.file, place.key, outcome)

    @contextmanager
    def unfinished(
        self, experiment: Experiment, data: Data | None, fingerprint: Fingerprint
    ) -> Iterator[Path | None]:
        """A folder for the run's checkpoint, with that of a stopped attempt if it is current.

        There is none while another sweep trains the same run.
        """
        with claim(folder := self._unfinished(experiment)) as is_ours:
            if is_ours:
                try:
                    begin_in(folder, experiment, data, current=fingerprint)
                except SaflError:
                    for file in folder.glob("[!.]*"):
                        file.unlink()
                    begin_in(folder, experiment, data, current=fingerprint)
            yield folder if is_ours else None

    def end(self, experiment: Experiment) -> None:
        if (folder := self._unfinished(experiment)).exists():
            with claim(folder) as is_ours:
                if is_ours:
                    shutil.rmtree(folder, ignore_errors=True)

    def _unfinished(self, experiment: Experiment) -> Path:
        return self.root.resolve() / f".{self.folder(experiment).name}"

    def _judge(
        self,
        path: Path,
        settings: dict[str, Any],
        provenance: dict[str, Any],
        experiment: Experiment,
        fingerprint: Fingerprint,
        data: Data | None,
    ) -> bool:
        if provenance["finished_at"] < self.fresh_since:
            return False
        if fingerprint["code"] and "code" not in (provenance.get("fingerprint") or {}):
            return False  # it has no text to compare the user's with
        reason: str | None = "a default setting has changed"
        stored = PLAIN_DEFAULTS | settings
        if all(stored[key] == value for key, value in experiment.settings().items()):
            if experiment.train and not data:
                # A download that other work has left in the cache does not outdate precious runs.
                data = data_at_hand(experiment.dataset_name, downloaded=not self.precious)
            reason = what_changed(experiment, provenance, fingerprint, data)
        if reason:
            self._refuse_if_precious(path, reason, fingerprint)
        return not reason

    def _refuse_if_precious(self, path: Path, reason: str, fingerprint: Fingerprint) -> None:
        """A run of the user's own code is never precious, as they expect an edit to retrain it."""
        if self.precious and not (self.fresh_since or fingerprint["code"]):
            raise SaflError(
                f"The stored run {path} is outdated: {reason}. Delete that to retrain it, or "
                "retrain all with FRESH=1 (safl reproduce --fresh), which can take hours."
            )

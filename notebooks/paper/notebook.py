"""A notebook's connection to its profile, its stored runs and its folder of results."""

import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from IPython.display import display
from matplotlib import pyplot
from matplotlib.figure import Figure
from PIL import Image

import safl
from paper import report
from paper.claims import Claim, Evidence
from paper.options import Options
from paper.results_folder import ResultsFolder
from paper.text import as_csv, as_markdown
from safl.analysis.style import paper_style
from safl.analysis.table import Comparison
from safl.errors import SaflError, unknown
from safl.experiments.cost import Missing
from safl.experiments.experiment import by_field_name
from safl.experiments.unused import refuse_unused
from safl.processes import collect_garbage_rarely
from safl.runs.dispatch import check
from safl.settings import kebab

PROFILES = ("paper", "quick")
MOST_ROWS = 25  # of a table on the screen
_MOST_VALUES, _UNASKED_SECONDS = 1000, 600
_LAUNCH_SECONDS = 20  # of a run on a real runtime, before its clock starts
_DPI, _SCREEN_DPI = 160, 105


class Notebook:
    """Writes each figure and table to a file named after the notebook, and shows it.

    The plain-text form of an output is its numbers as CSV, which is what nbval compares.
    """

    def __init__(self, name: str, profile: str, train_missing: bool = False) -> None:
        if profile not in PROFILES:
            raise unknown("profile", str(profile), PROFILES)
        if not isinstance(train_missing, bool):
            raise SaflError(f"train_missing is True or False, not {train_missing!r}.")
        collect_garbage_rarely()
        self.name, self.profile, self._train_missing = name, profile, train_missing
        self._entries: report.Entries = {}  # its verdicts and findings so far
        options = self._options = Options.from_environment()
        # Only `safl reproduce` may replace the committed figures, and not a reader's edits.
        self._out = ResultsFolder(options.out_folder("drafts" if profile == "paper" else profile))
        self.store = safl.Store(
            options.store_folder(profile),
            options.fresh_since,
            precious=profile == "paper",
            may_train=self._may_train,
            device=options.device,
            workers=options.workers,
        )

    # Parameters

    def value(self, given: Any) -> Any:
        """A parameter may have a value for each profile, as in `{"paper": 5, "quick": 2}`."""
        is_by_profile = isinstance(given, Mapping) and given.keys() == set(PROFILES)
        return given[self.profile] if is_by_profile else given

    def values(self, **parameter: Any) -> list[Any]:
        """One parameter as a list, with each value once. A single value is a list of one."""
        ((name, given),) = parameter.items()
        given = self.value(given)
        if isinstance(given, str) and re.fullmatch(r"range\(\d+(, ?\d+)?(, ?[1-9]\d*)?\)", given):
            given = range(*map(int, re.findall(r"\d+", given)))  # as typed on a command line
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            given = [] if given is None else [given]
        found = list(islice(getattr(given, "tolist", lambda: given)(), _MOST_VALUES + 1))
        if not 0 < len(found) <= _MOST_VALUES:
            raise SaflError(f"{name} needs from 1 to {_MOST_VALUES:,} values.")
        return [each for index, each in enumerate(found) if each not in found[:index]]

    def run_ids(self, seeds: Any, first: int = 1) -> range:
        if type(seeds := self.value(seeds)) is not int or not 1 <= seeds <= _MOST_VALUES:
            raise SaflError(f"seeds is how many seeds to run, from 1 to 1000, not {seeds!r}.")
        return range(first, first + seeds)

    @staticmethod
    def accuracy(target: Any) -> float:
        if not (isinstance(target, int | float) and 0 < target <= 1):
            raise SaflError(f"target is an accuracy above 0 and up to 1, not {target!r}.")
        return target

    def store_in(self, folder: str) -> safl.Store:
        return replace(self.store, root=self.store.root / folder)

    def changes(self, settings: Any, fixed: Iterable[str] = ()) -> dict[str, Any]:
        """The reader's `settings` under their Python names. The notebook sets those in `fixed`."""
        if not isinstance(settings := self.value(settings) or {}, Mapping):
            raise SaflError(f"settings must be like {{'local-epochs': 2}}, not {settings!r}.")
        changes = by_field_name(settings.items())
        if taken := changes.keys() & fixed:
            raise SaflError(f"The notebook sets {kebab(min(taken))} itself; use its parameters.")
        return changes

    @staticmethod
    def check(*grids: Sequence[safl.Experiment]) -> None:
        """Raise now what a later sweep of one of these grids would."""
        for grid in grids:
            refuse_unused(grid)
            for experiment in grid:
                check(experiment)

    def _may_train(self, missing: Missing) -> bool:
        if self._options.stored_only:
            return False
        if self._options.is_command or self._train_missing:
            return True
        launches = sum(each.runtime != "virtual" for each in missing.experiments)
        seconds = missing.seconds + _LAUNCH_SECONDS * launches
        if not missing.downloads and seconds < _UNASKED_SECONDS:
            return True
        minutes = max(1, round(seconds / 60))
        time = f"{minutes / 60:.1f} hours" if minutes > 90 else f"{minutes} min"
        download = "".join(f" and a download of {name}" for name in missing.downloads)
        smaller = ' or profile = "quick" for small runs' * (self.profile == "paper")
        raise SaflError(
            f"{len(missing.experiments)} of these runs are not stored and need about {time} "
            f"here{download}, so set train_missing = True to go ahead{smaller}."
        )

    # Results

    def figure(self, name: str, figure: Figure, numbers: pd.DataFrame, caption: str) -> None:
        """As PNG and PDF, with its numbers as CSV. `caption` names data, clock and seeds."""
        stem, png, pdf = f"{self.name}_{name}", BytesIO(), BytesIO()
        with paper_style():
            text = textwrap.fill(f"Data: {caption}.", int(17 * figure.get_figwidth()))
            figure.text(0.01, 0, text, fontsize=7, color="0.3", va="top")
            figure.savefig(png, format="png", dpi=_DPI, bbox_inches="tight")
            undated = {"CreationDate": None}
            figure.savefig(pdf, format="pdf", dpi=300, bbox_inches="tight", metadata=undated)
        pyplot.close(figure)
        self._out.write(f"{stem}.png", png.getvalue())
        self._out.write(f"{stem}.pdf", pdf.getvalue())
        self._out.write(f"{stem}_data.csv", csv := as_csv(numbers))
        self._report({})
        size = {"image/png": {"width": Image.open(png).width * _SCREEN_DPI // _DPI}}
        display({"image/png": png.getvalue(), "text/plain": csv}, metadata=size, raw=True)

    def table(self, name: str, full: pd.DataFrame, shown: pd.DataFrame, caption: str) -> None:
        """`full` goes into a CSV file. `shown` is what fits a screen, with headers in words."""
        stem = f"{self.name}_{name}"
        cut = f" These are {MOST_ROWS} of {len(shown)} rows." * (len(shown) > MOST_ROWS)
        text = f"{as_markdown(shown.head(MOST_ROWS))}\nData: {caption}.{cut}"
        self._out.write(f"{stem}.csv", csv := as_csv(full))
        self._out.write(f"{stem}.md", f"{text} [Full table]({stem}.csv)\n")
        self._report({})
        linked = f"{text} [Full table]({self._link(f'{stem}.csv')})"
        display({"text/markdown": linked, "text/plain": csv}, raw=True)

    def comparison(self, name: str, table: Comparison, caption: str) -> None:
        shown = table.filter(regex="^(seconds|speedup|final|seeds|pairs|misses)").as_text()
        full = pd.DataFrame(table).reset_index()
        self.table(name, full, shown.reset_index(names="Contender"), caption)

    def judge(self, evidence: Evidence, *claims: Claim) -> None:
        """Shows the verdicts, which also go into claims.md."""
        verdicts = {claim.id: claim.verdict(evidence, self.name) for claim in claims}
        self._report(verdicts)
        lines = []
        for key, found in verdicts.items():
            lines += [f"- **Claim {key}: {found['verdict']}.** {found['statement']}"]
            parts = {"Ours": "ours", "Over seeds": "seeds", "Published": "published"}
            lines += [f"  - {title}: {found[part]}" for title, part in parts.items() if found[part]]
        table = pd.DataFrame(verdicts).T[["verdict", "ours", "seeds"]].reset_index(names="claim")
        display({"text/markdown": "\n".join(lines), "text/plain": as_csv(table)}, raw=True)

    def conclude(self, title: str, text: str, shown_in: str, caption: str) -> None:
        """A finding of our own, which also goes into claims.md beside a link to its figure."""
        self.say(text)
        found = {"finding": text, "runs": caption, "figure": f"{self.name}_{shown_in}"}
        self._report({title: found})

    @staticmethod
    def say(text: str) -> None:
        display({"text/markdown": text, "text/plain": " ".join(text.split())}, raw=True)

    def _report(self, entries: report.Entries) -> None:
        """Any new result outdates what an earlier run of this notebook concluded."""
        self._entries |= entries
        report.record(self._out, self.profile, self.name, self._entries)

    def _link(self, file: str) -> str:
        """`safl reproduce` saves the notebook one folder below its results."""
        here = self._out.path / "notebooks" if self._options.is_command else Path.cwd()
        return quote(Path(os.path.relpath(self._out.path / file, here)).as_posix())

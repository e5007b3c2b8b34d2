"""A notebook's connection to its profile, the stored runs and the figures folder."""

import textwrap
from collections.abc import Callable, Sequence
from functools import lru_cache
from io import BytesIO
from typing import Any

import pandas as pd
from IPython.display import display
from matplotlib.collections import FillBetweenPolyCollection

from safl.analysis.metrics import Runs, by_setting, summarize
from safl.analysis.style import Plot, paper_style
from safl.errors import unknown
from safl.experiment import by_field_name
from safl.runs.dispatch import Compute, check
from safl.runs.store import Store
from safl.runs.sweep import run_all, stored_runs
from safl.runs.unused import refuse_unused
from safl.studies.claims import CLAIMS
from safl.studies.designs import Design, Variants
from safl.studies.evidence import Evidence
from safl.studies.leaderboard.design import Contest
from safl.studies.options import Options
from safl.studies.profiles import PROFILES, recipe_for
from safl.studies.report import record
from safl.studies.results_folder import ResultsFolder
from safl.studies.safa.design import SafaDesign
from safl.studies.tables import article_summary, with_published
from safl.studies.text import as_csv, as_markdown

_DPI = 160
_NO_RUNS = "No run for this is stored."


class Checked(Exception):
    """Ends a notebook that was only to have its parameters checked."""


class _Finished(Runs):
    """Runs that no longer change, so that a notebook's tables and figures share their summaries."""

    _summarize = staticmethod(lru_cache(maxsize=1000)(summarize))


class Study:
    """Writes each figure and table to a file named after the study, and shows it.

    The plain-text form of an output is its numbers as CSV, which is what nbval compares.
    """

    def __init__(self, name: str, profile: str) -> None:
        if profile not in PROFILES:
            raise unknown("profile", str(profile), PROFILES)
        self.name, self.profile = name, profile
        options = self._options = Options.from_environment()
        self._compute = Compute(
            options.workers, device=options.device, rehearsals=options.rehearsals
        )
        # Only `safl reproduce` may replace the committed figures, and not a reader's edits.
        self._out = ResultsFolder(options.out_folder("drafts" if profile == "paper" else profile))
        self._out.path.mkdir(parents=True, exist_ok=True)
        self._asked: set[str] = set()  # the reader's settings, of the designs that have yet to run
        self._store = Store(
            options.store_folder(profile), options.fresh_since, precious=profile == "paper"
        )

    def plan(self, design: str, **parameters: Any) -> Any:
        """The profile's design with the notebook's parameters, checked before anything trains."""
        planned = PROFILES[self.profile]()[design].adjusted(**parameters)
        self._asked |= by_field_name((parameters.get("settings") or {}).items()).keys()
        for experiment in planned.experiments():
            check(experiment)
        return planned

    def run(self, *designs: Design | Variants, ray_address: str | None = None) -> list[Runs]:
        """Each design's runs, from one sweep, so that no core waits between designs."""
        self._begin(designs)
        wanted = [list(dict.fromkeys(design.experiments())) for design in designs]
        everything = [experiment for experiments in wanted for experiment in experiments]
        cheap = [each for each in everything if not each.train and each.runtime == "virtual"]
        costly = [each for each in everything if each.train or each.runtime != "virtual"]
        if self._options.stored_only:
            found = stored_runs(costly, self._store, self._compute)
        else:
            found = run_all(costly, self._store, self._compute._replace(ray_address=ray_address))
        runs = {run.experiment: run for run in [*found, *run_all(cheap, None, self._compute)]}
        return [_Finished(runs[each] for each in chosen if each in runs) for chosen in wanted]

    def outcomes(self, *designs: SafaDesign | Contest) -> list[Evidence]:
        """As `run`, for a study that keeps only each run's metrics."""
        self._begin(designs)
        recipe: Any = recipe_for(designs[0])
        return recipe.collect(
            list(designs), self._store, not self._options.stored_only, self._compute
        )

    def _begin(self, designs: Sequence[Any] = ()) -> None:
        if designs and self._asked:
            refuse_unused(
                [each for design in designs for each in design.experiments()], self._asked
            )
            self._asked = set()
        if self._options.only_check:
            raise Checked

    def figure(
        self,
        name: str,
        draw: Callable[..., Plot],
        runs: Runs | Evidence,
        *args: Any,
        **options: Any,
    ) -> None:
        """One figure for each data set among `runs`, as PNG and PDF, with its numbers as CSV."""
        self._begin()
        if not runs:
            self.say(_NO_RUNS)
        for dataset, shown in runs.by_data().items():
            figure, numbers = draw(shown if len(shown) < len(runs) else runs, *args, **options)
            suffix = f"_{dataset}" if len(shown) < len(runs) else ""
            stem, png, pdf = f"{self.name}_{name}{suffix}", BytesIO(), BytesIO()
            banded = any(panel.findobj(FillBetweenPolyCollection) for panel in figure.axes)
            band = "; bands span the seeds" if banded and "seeds" in shown.caption else ""
            with paper_style():
                caption = textwrap.fill(
                    f"Data: {shown.caption}{band}.", int(17 * figure.get_figwidth())
                )
                figure.supxlabel(caption, fontsize=7, color="0.3", x=0.01, ha="left")
                figure.savefig(png, format="png", dpi=_DPI)
                figure.savefig(pdf, format="pdf", dpi=300, metadata={"CreationDate": None})
            csv = as_csv(numbers)
            self._out.write(f"{stem}.png", png.getvalue())
            self._out.write(f"{stem}.pdf", pdf.getvalue())
            self._out.write(f"{stem}_data.csv", csv)
            display(
                {"image/png": png.getvalue(), "text/plain": csv},
                metadata={"image/png": {"width": round(105 * figure.get_figwidth())}},
                raw=True,
            )

    def table(
        self, name: str, build: Callable[..., pd.DataFrame], runs: Runs | Evidence, *args: Any
    ) -> None:
        """A table, as CSV and Markdown."""
        self._begin()
        if not runs:
            self.say(_NO_RUNS)
            return
        table, stem = build(runs, *args), f"{self.name}_{name}"
        markdown = f"Data: {runs.caption}.\n\n{as_markdown(table)}"
        self._out.write(f"{stem}.csv", as_csv(table))
        self._out.write(f"{stem}.md", markdown)
        display({"text/markdown": markdown, "text/plain": as_csv(table)}, raw=True)

    def judge(self, evidence: str, runs: Runs | Evidence) -> None:
        """The verdicts on the claims that name this `evidence`. They also go into claims.md."""
        means, by_seed = _to_judge(evidence, runs) if runs else (None, [])
        verdicts, lines = {}, []
        for claim in (claim for claim in CLAIMS if claim.evidence == evidence):
            verdict, ours = ("not tested", _NO_RUNS) if means is None else claim.verdict(means)
            found = {"verdict": verdict, "ours": ours, "seeds": "", "runs": ""}
            if verdict != "not tested":
                found |= {"seeds": claim.over_seeds(by_seed), "runs": runs.caption}
            verdicts[claim.id] = found
            lines += [f"- **Claim {claim.id}: {verdict}.** {claim.statement}", f"  - Ours: {ours}"]
            lines += [f"  - Over seeds: {found['seeds']}"] * bool(found["seeds"])
            lines += [f"  - Published: {claim.published}", f"  - Rule: {claim.rule}"]
        record(self._out, self.profile, verdicts)
        table = pd.DataFrame({"claim": key, **found} for key, found in verdicts.items())
        display({"text/markdown": "\n".join(lines), "text/plain": as_csv(table)}, raw=True)

    def conclude(
        self, title: str, write: Callable[[Any], str], runs: Runs | Evidence, figure: str
    ) -> None:
        """A finding of our own, which also goes into claims.md beside a link to `figure`."""
        self.say(text := write(runs) if runs else _NO_RUNS)
        if runs:
            found = {"finding": text, "runs": runs.caption, "figure": f"{self.name}_{figure}"}
            record(self._out, self.profile, {title: found})

    @staticmethod
    def say(text: str) -> None:
        display({"text/markdown": text, "text/plain": text}, raw=True)


def _to_judge(evidence: str, runs: Runs | Evidence) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """All seeds together, and each alone on the settings that have every seed."""
    if isinstance(runs, Evidence):
        seeds = runs.table.groupby("run_id") if "run_id" in runs.table else []
        return runs.table, [table for _, table in seeds]
    summary, paper = article_summary(runs), "preprint" if evidence == "preprint" else "article"
    counts = by_setting(summary)["run_id"].transform("size")
    seeds = summary[counts == counts.max()].groupby("run_id")
    return with_published(summary, paper), [with_published(table, paper) for _, table in seeds]

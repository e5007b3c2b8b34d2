"""claims.md: every claim with the published figure, ours, the verdict and its rule."""

import json
from pathlib import Path

import pandas as pd
from filelock import FileLock

from safl.studies.claims import CLAIMS
from safl.studies.claims.claim import Claim
from safl.studies.results_folder import ResultsFolder
from safl.studies.text import as_markdown

Entries = dict[str, dict[str, str]]

_INTRODUCTION = """\
# Claims: {profile} profile

{tally}. [docs/reproduction.md](../../docs/reproduction.md#where-we-differ) explains the paper
profile's failures.

N is the number of clients, F the number of fast ones, and M the replies that end a round. Each
verdict is computed from means over seeds, by [a rule](#rules) whose tolerances are ours.
"Ours" spans the settings that the claim covers. "Over seeds" averages those of them that have
every seed, and gives a 95% t interval. In a claim of the article, a time to 50% counts from the
end of round 1, as it does there.
"""
_PAPERS = (
    "The FedSaSync preprint (arXiv:2606.24230)",
    "The FedSaSync article (SoftwareX, 2026)",
    "SAFA (arXiv:1910.01355), as in its authors' workbook and under their accounting",
)
_UNJUDGED = {"verdict": "not tested", "ours": "Its notebook has not run.", "seeds": "", "runs": ""}


def record(folder: ResultsFolder, profile: str, entries: Entries) -> None:
    """Add verdicts by claim id, or findings by title, to the others', and rewrite claims.md."""
    out = folder.path
    with FileLock(out / ".claims.lock"):  # two notebooks may run at once
        folder.refuse_if_taken("claims.json")
        file = out / "claims.json"
        known = (json.loads(file.read_bytes()) if file.exists() else {}) | entries
        folder.write(file.name, json.dumps(known, indent=1, sort_keys=True) + "\n")
        folder.write("claims.md", _page(out, profile, known))


def _page(out: Path, profile: str, known: Entries) -> str:
    table = pd.DataFrame(_row(out, claim, _UNJUDGED | known.get(claim.id, {})) for claim in CLAIMS)
    counts = table["Verdict"].str.strip("*").value_counts()
    tally = ", ".join(f"{name}: {counts.get(name, 0)}" for name in ("holds", "fails", "not tested"))
    parts = [_INTRODUCTION.format(profile=profile, tally=tally.capitalize())]
    if findings := sorted((title, each) for title, each in known.items() if "finding" in each):
        parts.append("## What the papers do not show\n")
    for title, each in findings:
        link = _link(out, each["figure"])
        parts.append(f"**{title}.** {each['finding']} ({link}; {each['runs']})\n")
    for paper, rows in table.groupby([claim.position[0] for claim in CLAIMS]):
        parts.append(f"## {_PAPERS[paper]}\n\n{_verdicts(rows)}")
    parts.append(f"## Rules\n\n{as_markdown(table[['Id', 'Rule']], escape=False)}")
    return "\n".join(parts)


def _verdicts(rows: pd.DataFrame) -> str:
    """The table, and below it which runs each claim rests on."""
    captions = rows[rows["Runs"] != ""].groupby("Runs", sort=False)["Id"].agg(", ".join)
    notes = "".join(f"- {ids}: {runs}.\n" for runs, ids in captions.items())
    return f"{as_markdown(rows.drop(columns=['Rule', 'Runs']), escape=False)}\n{notes}"


def _row(out: Path, claim: Claim, found: dict[str, str]) -> dict[str, str]:
    return {
        "Id": claim.id,
        "Claim": claim.statement,
        "Verdict": f"**{found['verdict']}**",
        "Published": claim.published,
        "Ours": found["ours"],
        "Over seeds": found["seeds"],
        "Shown in": found["runs"] and _link(out, claim.figure),
        "Runs": found["runs"],
        "Rule": claim.rule,
    }


def _link(out: Path, stem: str) -> str:
    """A study of two data sets has a figure for each."""
    figures = sorted(path for path in out.glob(f"{stem}*.png") if path.stem != stem)
    links = [f"[{path.stem.removeprefix(f'{stem}_')}]({path.name})" for path in figures]
    for kind, suffix in {"figure": "png", "table": "md"}.items():
        links += [f"[{kind}]({stem}.{suffix})"] * (out / f"{stem}.{suffix}").exists()
    return ", ".join(links)

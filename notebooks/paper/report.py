"""claims.md: every claim with the published figure, ours, the verdict and its rule."""

import json
import re
from pathlib import Path

import pandas as pd
from filelock import FileLock

from paper.results_folder import ResultsFolder
from paper.text import as_markdown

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
_COLUMNS = ["Id", "Claim", "Verdict", "Published", "Ours", "Over seeds", "Shown in", "Runs", "Rule"]


def record(folder: ResultsFolder, profile: str, notebook: str, entries: Entries) -> None:
    """Replace a notebook's verdicts (by claim id) and findings (by title) in claims.md."""
    (out := folder.path).mkdir(parents=True, exist_ok=True)
    with FileLock(out / ".claims.lock"):  # two notebooks may run at once
        folder.refuse_if_taken("claims.json")
        file = out / "claims.json"
        earlier = json.loads(file.read_bytes()) if file.exists() else {}
        # An entry that names no notebook is of an earlier release, and goes too.
        known = {
            key: old for key, old in earlier.items() if old.get("notebook", notebook) != notebook
        }
        known |= {key: new | {"notebook": notebook} for key, new in entries.items()}
        folder.write(file.name, json.dumps(known, indent=1, sort_keys=True) + "\n")
        folder.write("claims.md", _page(out, profile, known))


def _page(out: Path, profile: str, known: Entries) -> str:
    ids = sorted((key for key, each in known.items() if "rule" in each), key=_position)
    table = pd.DataFrame([_row(out, key, known[key]) for key in ids], columns=_COLUMNS)
    counts = table["Verdict"].astype(str).str.strip("*").value_counts()
    tally = ", ".join(f"{name}: {counts.get(name, 0)}" for name in ("holds", "fails", "not tested"))
    parts = [_INTRODUCTION.format(profile=profile, tally=tally.capitalize())]
    if findings := sorted((title, each) for title, each in known.items() if "finding" in each):
        parts.append("## What the papers do not show\n")
    for title, each in findings:
        link = _link(out, each["figure"])
        parts.append(f"**{title}.** {each['finding']} ({link}; {each['runs']})\n")
    for paper, rows in table.groupby(table["Id"].map(lambda key: _position(key)[0])):
        parts.append(f"## {_PAPERS[int(str(paper))]}\n\n{_verdicts(rows)}")
    parts.append(f"## Rules\n\n{as_markdown(table[['Id', 'Rule']], escape=False)}")
    return "\n".join(parts)


def _verdicts(rows: pd.DataFrame) -> str:
    """The table, and below it which runs each claim rests on."""
    captions = rows[rows["Runs"] != ""].groupby("Runs", sort=False)["Id"].agg(", ".join)
    notes = "".join(f"- {ids}: {runs}.\n" for runs, ids in captions.items())
    return f"{as_markdown(rows.drop(columns=['Rule', 'Runs']), escape=False)}\n{notes}"


def _position(key: str) -> tuple[int, int, str]:
    """The preprint's claims come first, then the article's by number, then SAFA's."""
    return {"P": 0, "S": 2}.get(key[0], 1), int(re.sub(r"\D", "", key) or 0), key


def _row(out: Path, key: str, found: dict[str, str]) -> list[str]:
    verdict, link = f"**{found['verdict']}**", found["runs"] and _link(out, found["figure"])
    figures = [found[name] for name in ("published", "ours", "seeds")]
    return [key, found["statement"], verdict, *figures, link, found["runs"], found["rule"]]


def _link(out: Path, stem: str) -> str:
    """A study of two data sets has a figure for each."""
    figures = sorted(path for path in out.glob(f"{stem}*.png") if path.stem != stem)
    links = [f"[{path.stem.removeprefix(f'{stem}_')}]({path.name})" for path in figures]
    for kind, suffix in {"figure": "png", "table": "md"}.items():
        links += [f"[{kind}]({stem}.{suffix})"] * (out / f"{stem}.{suffix}").exists()
    return ", ".join(links)

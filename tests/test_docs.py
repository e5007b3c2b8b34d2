import re
import runpy

import pytest
from flwr.serverapp.strategy import FedAdam

import safl
from safl.cli import main
from safl.files import resource
from tests.helpers import grid_of, model, value

PAGES = [resource("README.md"), *sorted(resource("docs").glob("*.md"))]
# A block that begins with an import is a whole program. The others are lines for a user's app.
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S))
}


COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"^safl (run (?!.*runtime=).*)", page.read_text(), re.M)
]
STRATEGY_LINES = sorted(
    {line for page in PAGES for line in re.findall(r"^strategy = safl.*", page.read_text(), re.M)}
)


def first_study(runs, **_):
    summary = runs.summary().set_index("name")
    assert summary.loc["FedSaSync", "total_seconds"] < summary.loc["FedAvg", "total_seconds"] / 2
    assert summary["final_accuracy"].between(0.5, 1).all()


def own_strategy(runs, **_):
    summary = runs.summary()
    assert {run.stop_reason for run in runs} == {"max_seconds"}
    accuracy = summary.groupby("strategy")["final_accuracy"].mean()
    assert 0.6 < accuracy.pop("SAFA") < accuracy.min()  # it waits for every client
    assert accuracy.between(0.85, 0.92).all()
    late = summary.groupby("strategy")["mean_staleness"].mean()
    assert late["MedianBuff, M = 4"] == late["FedBuff, M = 4"] > late["M = 4"] > late["SAFA"] == 0


def own_model(result, **_):
    assert (len(result.rounds), result.rounds["accuracy"].iloc[-1] > 0.9) == (50, True)


def estimate(result, **_):
    assert result[:3] == (4, 0, 4) and result.seconds > 0


def stored_run(run, runs, **_):
    assert safl.Run.load("my-run").rounds.equals(run.rounds) and run.rounds.equals(runs[0].rounds)
    times = runs.summary(targets=[0.5])["seconds_to_50pct"]
    assert all(time in each.rounds["time"].tolist() for time, each in zip(times, runs, strict=True))


def staleness_rule(runs, **_):
    constant, halving = (run.updates.query("outcome == 'aggregated'") for run in runs)
    assert set(constant["staleness_weight"]) == {1} and halving["staleness"].max() > 0
    assert halving["staleness_weight"].equals(0.5 ** halving["staleness"])
    assert runs.summary()["final_loss"].nunique() == 2


def virtual_grid(result, **_):
    """Three clients are at 3 after three rounds, and the slow one brings its 1."""
    assert result.arrays["0"].numpy().tolist() == [2.5, 2.5]


VALUES = {
    "README.md-0": first_study,
    "own-study.md-0": own_strategy,
    "own-study.md-1": own_model,
    "performance.md-0": estimate,
    "results.md-0": stored_run,
    "strategies.md-0": staleness_rule,
    "virtual.md-0": virtual_grid,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_the_docs_gives_what_its_page_says(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(PROGRAMS[name], names := {"__name__": "__main__"})
    assert "NaN" not in capsys.readouterr().out or name == "results.md-0"  # its empty columns
    VALUES[name](**names)


@pytest.mark.parametrize("line", STRATEGY_LINES)
def test_a_line_for_an_app_waits_for_no_straggler(line):
    exec(line, names := {"safl": safl, "FedAdam": FedAdam})
    result = names["strategy"].start(grid_of([60, 60] + [1] * 8), model(0), num_rounds=5)
    assert result.rounds["time"][3] < 6 and value(result.arrays) > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_in_the_docs_learns(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 0
    assert safl.Run.load("my-run").rounds["accuracy"].iloc[-1] > 0.6


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_what_is_written_from_the_settings_is_current():
    script = runpy.run_path(resource("scripts/write_settings.py"))
    assert resource("docs/settings.md").read_text() == script["page"]()
    assert resource("pyproject.toml").read_text() == script["pyproject"]()

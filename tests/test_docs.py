import re
import runpy
from pathlib import Path

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam

import safl
from safl import parts
from safl.cli import main
from safl.files import resource
from tests.helpers import grid_of, model, reply_with, value

PAGES = [resource("README.md"), *sorted(resource("docs").glob("*.md"))]
INDEXES = [resource(name) for name in ("CHANGELOG.md", "data/README.md", "figures/README.md")]
# A block that begins with an import is a whole program. The others are lines for a user's app.
PROGRAMS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(import .*?)```", page.read_text(), re.S))
}


COMMANDS = [
    line
    for page in PAGES
    for line in re.findall(r"^safl (run (?!.*(?:runtime|app)=).*)", page.read_text(), re.M)
]
STRATEGY_LINES = sorted(
    {line for page in PAGES for line in re.findall(r"^strategy = safl.*", page.read_text(), re.M)}
)


def first_study(runs, summary, **_):
    shown = re.search(r"```text\n(.*?)```", resource("docs/first-study.md").read_text(), re.S)[1]
    header, _, *rows = shown.splitlines()
    means = summary[header.split()].mean()
    assert len(rows) == len(means)
    for strategy, *numbers in (row.rsplit(maxsplit=3) for row in rows):
        assert means.loc[strategy].tolist() == pytest.approx(list(map(float, numbers)), abs=0.011)
    assert round(summary["participation_fast"].mean()["M = 8"]) == 21
    assert len(runs) == 4 and Path("accuracy.png").stat().st_size


def three_strategies(runs, **_):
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
    assert late["MedianBuff, M = 4"] == late["FedBuff, M = 4"] > late["M = 4"]
    assert late["M = 4"] > late["SAFA"] == pytest.approx(0.04, abs=0.005)  # a few are late


def own_trigger(result, **_):
    """The three slow clients hold up no round, and their late replies are merged."""
    assert result.rounds["time"].diff().max() < 2 and result.rounds["updates"].min() == 6
    merged = result.updates.query("outcome == 'aggregated' and client < 3")
    assert merged["client"].nunique() == 3 and merged["staleness"].min() > 0


def own_model(result, **_):
    assert (len(result.rounds), result.rounds["accuracy"].iloc[-1] > 0.9) == (50, True)


def estimate(result, **_):
    assert result[:3] == (4, 0, 4) and result.seconds > 0


def stored_run(run, runs, **_):
    assert safl.Run.load("my-run").rounds.equals(run.rounds) and run.rounds.equals(runs[0].rounds)
    times = runs.summary(targets=[0.5])["seconds_to_50pct"]
    assert all(time in each.rounds["time"].tolist() for time, each in zip(times, runs, strict=True))


def compass(result, **_):
    """A first task has 25 of an epoch's 5 steps, and later ones end together in groups."""
    first = result.updates.query("sent_round == 1 and sent_at == 0 and client >= 2")["duration"]
    assert first.mean() == pytest.approx(5 * 1.24, rel=0.05)
    assert result.rounds["updates"].max() >= 10


def staleness_rule(runs, **_):
    constant, halving = (run.updates.query("outcome == 'aggregated'") for run in runs)
    assert set(constant["staleness_weight"]) == {1} and halving["staleness"].max() > 0
    assert halving["staleness_weight"].equals(0.5 ** halving["staleness"])
    assert runs.summary()["final_loss"].nunique() == 2


def grid_of_any_shape(runs, **_):
    seconds = runs.summary().groupby(["number_slow", "strategy"])["round_seconds"].mean()
    assert len(runs) == 8 and len(runs.where(number_slow=2)) == 5
    is_fast = {(2, "M = 6"): True, (2, "M = 8"): True, (4, "M = 6"): True}
    assert (seconds < 2).to_dict() == is_fast | {(2, "FedAvg"): False, (4, "FedAvg"): False}


def outcomes(table, again, **_):
    """M = 10 waits in all ten rounds for a client that computes for 0.56 s and sleeps for 5."""
    assert table["seconds"][1] == pytest.approx(56, abs=1) and table["seconds"][0] < 20
    assert again["seconds"].tolist() == table["seconds"].tolist() and list(again.index) == [0, 2]


def virtual_grid(result, **_):
    """Three clients are at 3 after three rounds, and the slow one brings its 1."""
    assert result.arrays["0"].numpy().tolist() == [2.5, 2.5]


def comparison(tuned, table, **_):
    assert [each.run_id for each in tuned] == [safl.Experiment().run_id] * 2
    assert table["seeds"].tolist() == [3, 3] and table.loc["FedSaSync", "speedup"] > 2
    assert r"\label{tab:methods}" in Path("table.tex").read_text()
    assert Path("curves.pdf").stat().st_size


def own_loop(result, **_):
    assert result.rounds["accuracy"].iloc[-1] > 0.8
    assert result.rounds["train_loss"].is_monotonic_decreasing


def scaffold(runs, **_):
    plain, corrected = runs.summary()["final_loss"]
    assert corrected < plain


def own_split(by_id, two_labels, **_):
    assert (by_id.num_clients, two_labels.num_clients) == (40, 10)


def own_fleet(times, **_):
    assert times == [11, 22, 33, 44, 55, 66, 84]


VALUES = {
    "fleet.md-0": own_fleet,
    "comparing.md-0": comparison,
    "own-client.md-0": own_loop,
    "own-client.md-1": scaffold,
    "own-client.md-2": own_split,
    "README.md-0": three_strategies,
    "first-study.md-0": first_study,
    "own-study.md-0": own_strategy,
    "own-study.md-1": own_trigger,
    "own-study.md-2": own_model,
    "performance.md-0": estimate,
    "results.md-0": stored_run,
    "strategies.md-0": compass,
    "strategies.md-1": staleness_rule,
    "sweeps.md-0": grid_of_any_shape,
    "sweeps.md-1": outcomes,
    "virtual.md-0": virtual_grid,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_in_the_docs_gives_what_its_page_says(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(PROGRAMS[name], names := {"__name__": "__main__"})
    assert "NaN" not in capsys.readouterr().out or name == "results.md-0"  # its empty columns
    VALUES[name](**names)


def app_that_adds_one():
    app = ClientApp()

    @app.train()
    def train(message, context):
        return reply_with(message, model(value(message.content["arrays"]) + 1), train_loss=1.0)

    @app.evaluate()
    def evaluate(message, context):
        return reply_with(message, None, loss=1.0)

    return app


@pytest.mark.parametrize("line", STRATEGY_LINES)
def test_a_line_for_an_app_waits_for_no_straggler(line):
    exec(line, names := {"safl": safl, "parts": parts, "FedAdam": FedAdam})
    grid = grid_of([60, 60] + [1] * 8, app_that_adds_one())
    result = names["strategy"].start(grid, model(0), num_rounds=5)
    assert result.rounds["time"][3] < 6 and value(result.arrays) > 0


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_in_the_docs_learns(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(command.split()) == 0
    assert safl.Run.load("my-run").rounds["accuracy"].iloc[-1] > 0.6


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
    return anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", PAGES + INDEXES, ids=lambda page: f"{page.parent.name}/{page.name}"
)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)", page.read_text())
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []


def test_what_is_written_from_the_settings_is_current():
    script = runpy.run_path(resource("scripts/write_settings.py"))
    assert resource("docs/settings.md").read_text() == script["page"]()
    assert resource("pyproject.toml").read_text() == script["pyproject"]()

"""What earlier releases stored still opens and goes on. Each folder is named for its format."""

import shutil
from functools import partial
from pathlib import Path

import pytest
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvgM

import safl
from paper import safa
from safl.store.store import Store
from tests.helpers import grid_of, model, reply_with, value

HERE = Path(__file__).parent


def with_a_server_optimiser(fraction_evaluate, **options):
    stock = FedAvgM(server_momentum=0.5, fraction_evaluate=fraction_evaluate)
    return safl.SemiAsync(stock, semiasync_deg=2, **options)


def app_with_a_loss():
    app = ClientApp()

    @app.train()
    def train(message, context):
        client, weight = context.node_config["partition-id"], value(message.content["arrays"])
        loss = 4 / message.content["config"]["server-round"]
        return reply_with(message, model(weight / 2 + client + 1), 1 + client, train_loss=loss)

    return app


WITH_TOY_APP = {"": safl.AutoSaSync, "-area": partial(safl.AREA, semiasync_deg=2)}
WITH_A_LOSS = {
    "-adasync": partial(safl.AdaSync, semiasync_deg=1),
    "-backup": safl.BackupWorkers,
    "-ca2fl": partial(safl.CA2FL, semiasync_deg=2),
    "-fedavgm": with_a_server_optimiser,
    "-fedcs": safl.FedCS,
    "-fedsa": partial(safl.FedSA, semiasync_deg=2),
    "-local": partial(safl.Local, fraction_train=0.5),
}


@pytest.mark.parametrize("name", [*WITH_TOY_APP, *WITH_A_LOSS])
def test_a_checkpoint_after_four_rounds_goes_on_exactly(name, tmp_path):
    make = WITH_TOY_APP.get(name) or partial(WITH_A_LOSS[name], fraction_evaluate=0)

    def play(**options):
        strategy, rounds = make(**options), []
        strategy.on_round = lambda _: rounds.append(1)
        grid = grid_of([1, 1.5, 4, 7], app_with_a_loss() if name in WITH_A_LOSS else None)
        return strategy.start(grid, model(0), 9), len(rounds)

    folder = shutil.copytree(HERE / f"checkpoint-3{name}", tmp_path / "copy")
    (resumed, played), (whole, _) = play(checkpoint_dir=folder), play()
    assert played == 9 - 4
    assert resumed.arrays == whole.arrays
    whole.rounds.loc[:3, ["train_loss", "step_size"]] = float("nan")  # it did not keep these
    assert resumed.rounds.equals(whole.rounds) and resumed.updates.equals(whole.updates)


def test_a_run_that_was_stopped_before_the_first_release_opens_but_does_not_go_on(tmp_path):
    folder = shutil.copytree(HERE / "stopped-run-1", tmp_path / "copy")
    stopped = safl.Run.load(folder)
    assert (stopped.stop_reason, len(stopped.rounds)) == ("running", 3)
    with pytest.raises(safl.SaflError, match="before safl's first release"):
        safl.run(stopped.experiment, out=folder)


@pytest.mark.parametrize("name", ["run-3-fedavg", "run-3-fedbuff", "run-3-safa"])
def test_a_finished_run_extends(name, tmp_path):
    folder = shutil.copytree(HERE / name, tmp_path / "copy")
    longer, rounds = safl.Run.load(folder).experiment.replace(num_server_rounds=7), []
    extended = safl.run(longer, out=folder, on_round=lambda _: rounds.append(1))
    whole = safl.run(longer)
    assert len(rounds) == 7 - 3
    assert extended.updates.equals(whole.updates)
    assert extended.rounds["loss"].tolist() == pytest.approx(whole.rounds["loss"].tolist(), 1e-5)


def test_a_run_whose_times_were_wrong_opens_but_does_not_go_on(tmp_path):
    folder = shutil.copytree(HERE / "run-3-local-steps", tmp_path / "copy")
    longer = safl.Run.load(folder).experiment.replace(num_server_rounds=7)
    with pytest.raises(safl.SaflError, match="time now follows its work"):
        safl.run(longer, out=folder)
    assert len(safl.Run.load(folder).rounds) == 4


@pytest.mark.parametrize("folder", sorted(HERE.glob("store-*/*-run*")), ids=lambda f: f.name)
def test_a_stored_run_is_current_unless_it_is_cut_short(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / folder.name)
    stored = safl.Run.load(copy)
    (found,) = safl.sweep(stored.experiment, store=Store(tmp_path, precious=True))
    assert found.provenance["finished_at"] == stored.provenance["finished_at"]
    for table in (copy / "rounds.csv", copy / "updates.csv"):
        whole = table.read_text()
        table.write_text(whole[: whole.rfind("\n", 0, len(whole) // 2) + 1])
        with pytest.raises(safl.SaflError, match="cut short"):
            safl.Run.load(copy)
        table.write_text(whole)


def test_outcomes_are_current_and_gain_a_seed_unless_a_default_has_changed(tmp_path, monkeypatch):
    def collect(play):
        store = Store(folder, precious=True, may_train=lambda missing: play)
        return safl.outcomes(cell, keep=safa.ON_THE_LOOP, store=store, run_id=[1, 2, 3])

    cell = safa.protocol(safa.task(1, crash_prob=0.3, num_server_rounds=5), "SAFA", 0.5)
    folder = shutil.copytree(HERE / "store-3", tmp_path / "copy")
    old, more = collect(play=False), collect(play=True)
    assert (len(old), len(more)) == (2, 3)
    assert collect(play=False)[:2].equals(old)
    safl.store.outcome_file._read.cache_clear()
    monkeypatch.setitem(safl.experiments.experiment.PLAIN_DEFAULTS, "batch-size", 64)
    with pytest.raises(safl.SaflError, match="default setting"):
        collect(play=False)

"""What convergence and differences conclude, on examples that can be worked by hand."""

import pandas as pd
import pytest

import safl
from paper.published import evidence
from tests.paper.notebook_code import definitions

BASE = safl.Experiment(train=False, number_slow=4, num_server_rounds=4)


def test_the_poll_sets_the_gain():
    """Tasks take 1.4 s and 5.8 s, and an evaluation 0.52 s."""
    code = definitions("convergence")
    base = code.PREPRINT.replace(train=False, number_slow=2, compute_spread=0)
    axes = {"polling_interval": [6, 0.05, 3], "semiasync_deg": [8, 10], "run_id": [0, 1]}
    text = code.polling_finding(code.gains_of(safl.sweep(base, store=None, **axes)))
    assert f"It is {6.32 / 1.92:.2f} [" in text
    assert f"] at the article's 0.05 s; {6.52 / 3.52:.2f} [" in text
    assert "at the preprint's 3 s; 1.00 [1.00, 1.00] at 6 s" in text


def test_the_efficiency_column_prefers_the_run_that_learns_less():
    runs = safl.sweep(BASE, semiasync_deg=[8, 16], store=None)
    runs[0].rounds[["loss", "accuracy"]] = [2.0, 0.2]
    runs[1].rounds[["loss", "accuracy"]] = [1.0, 0.6]
    text = definitions("convergence").efficiency_column(evidence(runs).means, runs[0])
    assert "highest for M = 8, which does not reach 50% and ends at 20.0%" in text
    assert "Soonest is M = 16" in text and "1.2 times as high" in text


def test_the_headline_sets_the_largest_m_that_never_stalls_against_fedavg():
    code = definitions("convergence")
    runs = safl.sweep(BASE, semiasync_deg=[18, 8, 16, 12], number_slow=[10, 4], store=None)
    runs += safl.sweep(BASE.replace(name="FedAvg"), store=None)
    for run in runs:
        run.rounds["time"] = [20, 30, 40, 50] if run.experiment.degree < 20 else [20, 60, 99, 140]
        run.rounds["accuracy"] = [0.1, 0.5, 0.6, 0.7]
    chosen = code.headliners(evidence(runs).means)
    assert chosen["contender"].tolist() == ["FedSaSync, M = 16", "FedSaSync, M = 8", "FedAvg"]
    text = code.answer(chosen, 0.5)
    assert "FedAvg reaches 50% in 60 s" in text
    assert "**2.0 times as long** as M = 16" in text and "makes it 4.0 times" in text


def test_the_spread_of_orders_leaves_out_what_the_seed_sets():
    losses = pd.DataFrame(
        {"run_id": [0, 0, 1, 1], "shuffle": [True, False] * 2, "loss": [1.0, 1.2, 7.2, 7.0]}
    )
    spread = definitions("differences").spread_of_orders(losses)
    assert spread == pytest.approx(losses["loss"].head(2).std())


def test_an_exchange_changes_one_loss_of_a_cell():
    fedavg = definitions("convergence").PREPRINT.replace(name="FedAvg", number_slow=0, train=False)
    runs = safl.sweep(fedavg, num_server_rounds=[2], store=None)
    runs[0].rounds[["time", "loss"]] = [[1, 2.04], [200, 1.0]]  # the published cell is 0.0052
    cell = definitions("differences").exchanged(runs, final_loss=1.52).iloc[0]
    assert [cell["ratio"], cell["ratio_after_exchange"]] == pytest.approx([1, 0.5])

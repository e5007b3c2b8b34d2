from safl.studies import findings
from safl.studies.profiles import PROFILES

import safl
from safl.analysis.runs import Runs
from safl.runs.sweep import run_all


def test_the_poll_sets_the_gain():
    """Tasks take 1.4 s and 5.8 s, and an evaluation 0.52 s."""
    design = PROFILES["quick"]()["polling"].adjusted(settings={"compute-spread": 0})
    text = findings.polling(run_all(design.experiments(), None))
    assert f"round is {6.52 / 3.52:.2f} [" in text
    assert f"At the article's 0.05 s it is {6.32 / 1.92:.2f} [" in text
    assert "at 6 s 1.00 [1.00, 1.00]" in text


def test_the_efficiency_column_prefers_the_run_that_learns_less():
    base = safl.Experiment(train=False, number_slow=4, num_server_rounds=4)
    runs = safl.sweep(base, semiasync_deg=[8, 16], store=None)
    runs[0].rounds[["loss", "accuracy"]] = [2.0, 0.2]
    runs[1].rounds[["loss", "accuracy"]] = [1.0, 0.6]
    text = findings.efficiency_column(Runs(runs))
    assert "highest for M = 8, which reaches 50% not in every seed and ends at 20.0%" in text
    assert "Soonest is M = 16" in text and "1.2 times as high" in text

"""`fleet=` takes a Fleet, a function, a reference or `phones`."""

import subprocess
import sys

import numpy as np
import pytest

import safl
from safl.fleet.phones import phone_latency, phone_links
from safl.fleet.speeds import Workload, fleet_for

BASE = safl.Experiment(
    train=False, num_clients=3, name="FedAvg", num_server_rounds=2, polling_interval=0
)


def by_number(client, task):
    return client + 1


SLOW_LINKS = safl.Fleet(by_number, up_mbps=[8, 8, 1], model_megabytes=1)
CRASHING = safl.Fleet(by_number, crash_prob=0.3)


def seconds(run):
    return run.rounds["time"].max()


@pytest.mark.parametrize(
    ("settings", "label", "total"),
    [
        ({"fleet": by_number}, f"{__name__}:by_number", 6),
        ({"fleet": f"{__name__}:by_number"}, f"{__name__}:by_number", 6),
        ({"fleet": f"{__name__}:SLOW_LINKS"}, f"{__name__}:SLOW_LINKS", 22),
        ({"fleet": SLOW_LINKS, "down_mbps": 8}, "Fleet", 24),
        ({"fleet": lambda c, t: 1, "number_slow": 1, "startup_seconds": 3}, "lambda", 15),
    ],
)
def test_each_form_runs_and_combines_with_the_settings(settings, label, total):
    experiment = BASE.replace(**settings)
    assert seconds(safl.run(experiment)) == total
    assert experiment.settings()["fleet"].partition("@")[0] == label


@pytest.mark.parametrize("workers", [1, 2])
def test_a_sweep_tells_fleets_apart(workers, tmp_path):
    fleets = [lambda c, t: 1, lambda c, t: 2, SLOW_LINKS, safl.Fleet(by_number)]
    runs = safl.sweep(BASE, fleet=fleets, run_id=[1, 2], store=tmp_path, workers=workers)
    assert list(map(seconds, runs)) == [2, 2, 4, 4, 22, 22, 6, 6]
    assert runs.summary()["fleet"].nunique() == 4


def test_only_an_edit_moves_a_run_in_a_new_process():
    def stored_as(speed):
        code = f"import safl; S = {speed}; f = safl.Fleet(lambda c, t: S, spells=[[(0, 9)]]); "
        code += "print(safl.Experiment(fleet=f).digest())"
        return subprocess.check_output([sys.executable, "-c", code])

    assert stored_as(1) == stored_as(1) != stored_as(2)


def test_a_stored_run_opens_without_an_import_and_repeats_if_it_can():
    for fleet in ("no_such_module:f@0123abcd", "no_such_module:f"):
        assert safl.Experiment.from_settings({"fleet": fleet}).settings()["fleet"] == fleet
    stored = BASE.replace(fleet=by_number).settings()
    assert seconds(safl.run(safl.Experiment.from_settings(stored))) == 6
    for fleet, cause in [(f"{__name__}:by_number", "has changed"), ("lambda", "could not store")]:
        with pytest.raises(safl.SaflError, match=cause):
            safl.run(safl.Experiment.from_settings(stored | {"fleet": f"{fleet}@0123abcd"}))


def test_a_run_extends_only_with_the_same_fleet(tmp_path):
    safl.run(BASE.replace(fleet=lambda c, t: 1), out=tmp_path)
    longer = BASE.replace(fleet=lambda c, t: 1, num_server_rounds=5)
    assert seconds(safl.run(longer, out=tmp_path)) == 5
    with pytest.raises(safl.SaflError, match="Choose another folder"):
        safl.run(longer.replace(fleet=lambda c, t: 2), out=tmp_path)


def test_a_fleets_faults_follow_the_runs_seed():
    base = BASE.replace(num_server_rounds=20)
    own = base.replace(fleet=f"{__name__}:CRASHING")
    updates = safl.run(own).updates
    assert updates.equals(safl.run(base.replace(fleet=by_number, crash_prob=0.3)).updates)
    assert updates.equals(safl.run(safl.Experiment.from_settings(own.settings())).updates)
    assert not updates.equals(safl.run(own.replace(run_id=2)).updates)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"fleet": "phone"}, "fleet cannot be 'phone'"),
        ({"fleet": [1, 2]}, "fleet cannot be"),
        ({"fleet": "math:pi"}, "fleet cannot be 3.14"),
        ({"fleet": "nowhere:f"}, "Could not import nowhere:f"),
        ({"fleet": lambda client: 1}, "failed with TypeError"),
        ({"fleet": lambda c, t: [1, 2][c]}, r"latency\(2, 0\) .* IndexError"),
        ({"fleet": lambda c, t: -1}, "must be 0 or more"),
        ({"fleet": "phones", "batches_per_second": 1}, "both give the speeds"),
        ({"fleet": "phones", "compute_spread": 1}, "fleet gives the speeds"),
        ({"fleet": by_number, "model_megabytes": 1}, "no link-mbps"),
        ({"fleet": SLOW_LINKS, "link_mbps": 1}, "both give up-mbps"),
        ({"fleet": SLOW_LINKS, "num_clients": 4}, "up_mbps for 3 clients, and there are 4"),
        ({"fleet": safl.Fleet(by_number, 0.1), "crash_prob": 0.2}, "both give crash-prob"),
        ({"fleet": safl.Fleet(by_number, timeout=5)}, "Give the experiment the same"),
        ({"fleet": lambda c, t: 1, "runtime": "supernodes"}, "top level of a module"),
        ({"fleet": SLOW_LINKS, "runtime": "supernodes"}, "top level of a module"),
        ({"link_mbps": 1, "down_mbps": 1, "up_mbps": 1}, "link-mbps would do nothing"),
        ({"up_mbps": [1, 2]}, "up-mbps has 2 speeds"),
    ],
)
def test_bad_input_is_refused_with_its_cause(settings, cause):
    with pytest.raises(safl.SaflError, match=cause):
        safl.run(BASE.replace(**settings))


def test_phones_have_flashs_tiers_and_links():
    latency = phone_latency([10] * 4000, seed=1)
    times = np.array([latency(client, 0) for client in range(4000)])
    slow, fast = times[times > 10], times[times < 3]
    assert (len(slow), len(fast)) == (pytest.approx(2126, abs=95), pytest.approx(18, abs=13))
    assert (slow.mean(), slow.std()) == pytest.approx((16.42, 0.995), abs=0.07)
    down, up = phone_links(4000, seed=1)
    assert (np.median(down), np.median(up), min(up)) == (34.544, 26.288, 3.448)


def test_a_given_link_overrules_that_of_the_phones():
    def transfers(**settings):
        work = Workload(np.array([32] * 3), 1, None, 32, lambda: 10**6)
        fleet = fleet_for(BASE.replace(fleet="phones", **settings), work)
        return [fleet.overhead(client, 0) for client in range(3)]

    down, up = np.array(phone_links(3, BASE.seed))
    assert transfers() == pytest.approx(8 / down + 8 / up)
    assert transfers(up_mbps=8) == pytest.approx(8 / down + 1)
    assert transfers(link_mbps=8) == [2, 2, 2]

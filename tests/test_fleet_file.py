import math

import pytest

import safl
from safl.experiments.assembly import build_fleet
from safl.fleet.file import read_fleet

CLEAN = "client,seconds\n0,1.5\n1,4\n0,2.25\n2,0.125\n"
EXPECTED = ((1.5, 2.25), (4,), (0.125,))


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "fleet.csv").write_bytes(text.encode(encoding))
        return tmp_path / "fleet.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").upper(),
        "Task times, March\n\n" + CLEAN.replace("\n", "\n,\n\n") + "client,seconds\n",
        'sep=,\n"Seconds","note","Client"\n"1,5",,0\n4,"a, b",1\n"2,25",,0\n"0,125",,2\n',
        "client,seconds\npi10,0.125\nPi1,1.5\npi2,4\nPI1,2.25\n",
        "client,seconds\n1.0,1.5\n2,4\n01,2.25\n10,1.25e-1\n",
    ],
)
def test_files_as_people_save_them(text, saved):
    assert safl.Experiment(fleet_file=saved(text)).fleet_seconds == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no row has the column names"),
        ("node,time\n0,1\n", "no row has the column names"),
        ("client,seconds\n", "no task"),
        ("client,seconds,Seconds\n0,1,2\n", "row 1 has two columns named `seconds`"),
        ("client,seconds\n0,1\n\n1,fast\n", "row 4: `seconds` is 'fast'"),
        ("client,seconds\n0,-1\n", "row 2: `seconds` is '-1'"),
        ("client,seconds\n0,nan\n", "row 2"),
        ("client,seconds\n0\n", "row 2: `seconds` is ''"),
        ("client,seconds\n0,1\nTotal,1\n", "row 3 looks like a summary"),
        ("client,seconds\n,1\n", "row 2 has no client"),
        ("client,seconds\n0,1,5\n", "row 2 has more cells"),
        ("client;seconds\n0;1.500\n", "row 2: '1.500' could be a decimal or a thousands mark"),
        ("client;seconds\n0;1,500\n1;2.5\n", "row 2: '1,500' could be"),
        ("client;seconds\n0;1.234,5\n", "row 2: `seconds` is"),
        ("client,sent_at,arrived_at\n0,5,4\n", "row 2: the reply arrived before"),
        ("client,sent_at,arrived_at\n0,0,4\n1,0,\n", "client 1 finished no task"),
    ],
)
def test_a_file_that_is_not_clear_is_refused_with_the_row_and_cause(text, message, saved):
    with pytest.raises(safl.SaflError, match=f"fleet.csv: .*{message}"):
        safl.Experiment(fleet_file=saved(text))


def test_unreadable_files_say_what_to_do(saved, tmp_path):
    with pytest.raises(safl.SaflError, match="Save it as CSV UTF-8"):
        read_fleet(saved(CLEAN, "utf-16"))
    with pytest.raises(safl.SaflError, match="No such file"):
        read_fleet(tmp_path / "other.csv")
    with pytest.raises(safl.SaflError, match="Keep a sample"):
        read_fleet(saved(CLEAN + "0,1\n" * 5_000_000))


def test_times_are_replayed_in_order_then_cycled_and_never_scaled(saved):
    settings = {"local_epochs": 3, "data_distribution": "dirichlet"}
    experiment = safl.Experiment(fleet_file=saved(CLEAN + "1,inf\n"), **settings)
    fleet = build_fleet(experiment, None).latency
    assert experiment.num_clients == 3
    assert [fleet(0, task) for task in range(5)] == [1.5, 2.25, 1.5, 2.25, 1.5]
    assert [fleet(1, task) for task in range(3)] == [4, math.inf, 4]
    with pytest.raises(safl.SaflError, match="gives the times of 3 clients"):
        experiment.replace(num_clients=4)


def test_a_stored_run_holds_its_times_and_not_the_file(saved, tmp_path):
    def total(text):
        experiment = safl.Experiment(
            fleet_file=saved(text), train=False, name="FedAvg", num_server_rounds=1
        )
        return safl.sweep(experiment, store=tmp_path / "store")[0].rounds["time"].item()

    assert [total(CLEAN), total(CLEAN.replace("1,4", "1,9"))] == [4, 9]
    (tmp_path / "fleet.csv").unlink()
    stored = [
        safl.Run.load(folder).experiment.fleet_seconds[1]
        for folder in (tmp_path / "store").iterdir()
    ]
    assert sorted(stored) == [(4,), (9,)]
    assert safl.Experiment.from_settings({"fleet-file": "/no/such/file"}).fleet_seconds is None


@pytest.mark.parametrize("row", ['"b,2,x', 'b,2,"x'])
def test_a_stray_quote_is_reported_in_its_own_row(row, tmp_path):
    (path := tmp_path / "times.csv").write_text(
        f"client,seconds,note\na,1,x\n{row}\n" + "c,3,x\n" * 9
    )
    with pytest.raises(safl.SaflError, match="row 3 opens a quote"):
        read_fleet(path)


def test_a_client_whose_tasks_take_hours_counts(tmp_path):
    (path := tmp_path / "times.csv").write_text("client,seconds\na,10\nb,9000\n")
    run = safl.run(
        safl.Experiment(fleet_file=path, train=False, name="FedAvg", num_server_rounds=1)
    )
    assert (run.rounds["time"].item(), run.rounds["updates"].item()) == (9000, 2)


PROFILES = "client,batches_per_second,up_mbps,start,end\na,1.5,2,0,10\na,,,20,inf\nb,3,0.25,,\n"


@pytest.mark.parametrize(
    "text",
    [
        PROFILES,
        "Our phones\n\n" + PROFILES.replace(",", ";").replace(".", ",").upper(),
        PROFILES.replace("_", " ").replace(",", "\t").replace("\n", "\r\n\r\n"),
        PROFILES.replace("_", "-").replace("a,,,", "A,1.5,2,"),
    ],
)
def test_speeds_links_and_spells_as_people_save_them(text, saved):
    stored = safl.Experiment(fleet_file=saved(text)).settings()
    assert (stored["num-clients"], stored["batches-per-second"]) == (2, [1.5, 3])
    assert (stored["up-mbps"], stored["down-mbps"]) == ([2, 0.25], None)
    assert stored["fleet-spells"] == [[[0, 10], [20, None]], None]
    assert safl.Experiment.from_settings(stored).settings() == stored


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("client,start,end\na,5,4\n", "row 2: the spell ends before it starts"),
        ("client,start,end\na,5,\n", "row 2: `end` is ''"),
        ("client,start,end\na,08:00,09:00\n", "row 2: `start` is '08:00'"),
        ("client,start,end\na,1700000000,1700000009\n", "row 2: .* from the start of the run"),
        ("client;start;end\na;0;3.600\n", "row 2: '3.600' could be"),
        ("client,start,end\na,,\n", "no figure"),
        ("client,up_mbps,Up Mbps\na,1,2\n", "row 1 has two columns named `up_mbps`"),
        ("client,up_mbps\na,0\n", "row 2: `up_mbps` is 0"),
        ("client,up_mbps\na,1\na,2\n", "row 3: client a has `up_mbps` 2, and 1 above"),
        ("client,up_mbps\na,1\nb,\n", "client b has no up-mbps"),
    ],
)
def test_unclear_figures_are_refused(text, message, saved):
    with pytest.raises(safl.SaflError, match=f"fleet.csv: .*{message}"):
        safl.Experiment(fleet_file=saved(text))


def test_files_are_joined_by_name(saved, tmp_path):
    times = saved("client,seconds,start,end\nb,2,noon,later\na,1,0,1\n")
    (spells := tmp_path / "spells.csv").write_text("client,start,end\nB,5,9\n")
    joined = safl.Experiment(fleet_file=[times, spells])
    assert (joined.fleet_seconds, joined.fleet_spells) == (((1,), (2,)), (None, ((5, 9),)))
    with pytest.raises(safl.SaflError, match="both give fleet-spells"):
        joined.replace(fleet_file=[spells, spells])
    with pytest.raises(safl.SaflError, match="file gives fleet-spells"):
        joined.replace(fleet_spells=[None, None])
    spells.write_text("client,start,end\nc,5,9\n")
    with pytest.raises(safl.SaflError, match="client c has no fleet-seconds"):
        safl.Experiment(fleet_file=[times, spells])

import numpy as np
import pandas as pd
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam, FedAvgM

import safl
from safl.seeds import keyed_rng
from safl.server import checkpoint, codec
from tests.helpers import WallGrid, grid_of, model, reply_with, toy_app, value

ROUNDS = 7
STRATEGIES = {
    "FedSaSync": lambda **options: safl.FedSaSync(fraction_train=0.8, **options),
    "FedAdam": lambda **options: safl.SemiAsync(FedAdam(), **options),
    "FedAvgM": lambda **options: safl.SemiAsync(FedAvgM(server_momentum=0.9), **options),
}


class Killed(BaseException):
    pass


def stateful_grid(computed=None):
    app = ClientApp()

    @app.train()
    def train(message, context):
        tasks = context.state.get("memory", {"tasks": 0})["tasks"] + 1
        context.state["memory"] = ConfigRecord({"tasks": tasks})
        ([] if computed is None else computed).append(message.metadata.group_id)
        weight = np.sin(value(message.content["arrays"])) + np.random.rand() + tasks  # noqa: NPY002
        return reply_with(message, model(weight), examples=tasks)

    app.evaluate()(
        lambda message, context: reply_with(message, loss=value(message.content["arrays"]))
    )

    def latency(client, task):
        return np.inf if client == 4 else keyed_rng(0, "test", client, task).exponential(1 + client)

    return safl.VirtualGrid(app, 5, latency, node_poll_seconds=0.3)


def start(strategy, grid, rounds=ROUNDS, kill_in=None):
    def central(number, arrays):
        if number == kill_in:
            raise Killed
        return MetricRecord({"weight": value(arrays)})

    return strategy.start(grid, model(0), rounds, timeout=4, evaluate_fn=central)


def assert_same(first, second):
    pd.testing.assert_frame_equal(first.rounds, second.rounds, check_exact=True)
    pd.testing.assert_frame_equal(first.updates, second.updates, check_exact=True)
    assert first.arrays == second.arrays
    for name in (
        "train_metrics_clientapp",
        "evaluate_metrics_clientapp",
        "evaluate_metrics_serverapp",
    ):
        assert getattr(first, name) == getattr(second, name)


@pytest.mark.parametrize("kill_in", range(1, ROUNDS + 1))
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_killed_virtual_run_resumes_to_the_uninterrupted_result(name, kill_in, tmp_path):
    def strategy(**options):
        return STRATEGIES[name](semiasync_deg=2, **options)

    whole, after = [], []
    expected = start(strategy(), stateful_grid(whole))
    with pytest.raises(Killed):
        start(strategy(checkpoint_dir=tmp_path), stateful_grid([]), kill_in=kill_in)
    if kill_in > 1:
        written = pd.read_csv(tmp_path / "rounds.csv")
        assert written["loss"].tolist() == expected.rounds["loss"][: kill_in - 1].tolist()
    assert_same(start(strategy(checkpoint_dir=tmp_path), stateful_grid(after)), expected)
    assert len(after) == len(whole) - expected.rounds["updates"][: kill_in - 1].sum()
    assert len(pd.read_csv(tmp_path / "updates.csv")) == len(expected.updates)


def test_a_kill_in_the_middle_of_a_write_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    dump = codec.dump

    def dying(saved, file):
        if len(saved["state"]["rows"]) == 4:
            file.write(b"half")
            raise Killed
        dump(saved, file)

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr(codec, "dump", dying)
        start(safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path), stateful_grid())
    resumed = start(safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path), stateful_grid())
    assert_same(resumed, start(safl.FedSaSync(semiasync_deg=2), stateful_grid()))


def test_a_finished_virtual_run_extends_to_a_longer_one(tmp_path):
    start(safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path), stateful_grid(), rounds=4)
    extended = start(safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path), stateful_grid())
    assert_same(extended, start(safl.FedSaSync(semiasync_deg=2), stateful_grid()))


def test_a_real_server_resumes_from_its_last_model(tmp_path):
    def strategy():
        return safl.FedSaSync(semiasync_deg=1, polling_interval=0, checkpoint_dir=tmp_path)

    with pytest.raises(Killed):
        start(strategy(), WallGrid([0.01, 1000]), kill_in=3)
    result = start(strategy(), WallGrid([0.01, 0.01]), rounds=3)
    assert value(result.arrays) == 3
    assert result.rounds["time"].is_monotonic_increasing
    assert result.updates.query("client == 1")["outcome"].tolist() == ["unfinished", "aggregated"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strategy": {"semiasync_deg": 1}}, "another semiasync_deg"),
        ({"strategy": {"staleness_decay": "hinge"}}, "another staleness_decay"),
        ({"arrays": model(0, 0)}, "another model"),
        ({"grid": [1, 1, 1]}, "another number of nodes"),
        ({"grid": (1, 2)}, "another seconds in <lambda> of the clients"),
        ({"arrays": model(100)}, "another first model. Seed"),
        ({"config": {"lr": 0.01}}, "another train_config"),
        ({"step": lambda client, weight: weight + 2}, "another <lambda> of the clients"),
        ({"strategy": {"staleness_decay": [1] * 9 + [0.5]}}, "very late replies"),
        ({"strategy": {"train_metrics_aggr_fn": lambda *_: None}}, "among its arguments"),
        ({"rounds": 2}, "longer than 2 rounds"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(change, message, tmp_path):
    def begin(strategy=(), arrays=None, grid=(1, 1), rounds=4, config=(), **app):
        options = {"semiasync_deg": 2, "checkpoint_dir": tmp_path, **dict(strategy)}
        safl.FedSaSync(**options).start(
            grid_of(grid, toy_app(**app)), arrays or model(0), rounds, 9, ConfigRecord(dict(config))
        )

    begin()
    before = (tmp_path / checkpoint.FILE).read_bytes()
    with pytest.raises(safl.SaflError, match=message):
        begin(**change)
    assert (tmp_path / checkpoint.FILE).read_bytes() == before


def test_a_run_with_unseeded_first_weights_goes_on_from_an_empty_record(tmp_path):
    def begin(arrays, rounds):
        strategy = safl.FedBuff(semiasync_deg=2, checkpoint_dir=tmp_path)
        return value(strategy.start(grid_of([1, 1]), arrays, rounds).arrays)

    begin(model(10), 3)
    assert begin(ArrayRecord(), 5) == pytest.approx(15)
    with pytest.raises(safl.SaflError, match="first model"):
        begin(model(11), 7)
    assert begin(model(10), 7) == pytest.approx(17)


def test_an_edited_rule_does_not_go_on_from_the_checkpoint(tmp_path):
    def begin(step):
        class Mine(safl.UpdateRule):
            def change(self, model, updates):
                return step * updates[0].delta

        return Mine(semiasync_deg=2, checkpoint_dir=tmp_path).start(grid_of([1, 1]), model(0), 4)

    assert value(begin(1).arrays) == value(begin(1).arrays) == 4
    with pytest.raises(safl.SaflError, match="another step in change of the strategy"):
        begin(2)


def test_a_users_table_is_left_alone_and_a_one_round_run_knows_its_own(tmp_path):
    strategy = safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path)
    (tmp_path / "rounds.csv").write_text("my notes")
    with pytest.raises(safl.SaflError, match="not this run's"):
        strategy.start(grid_of([1, 1]), model(0), 1)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["my notes"]
    (tmp_path / "rounds.csv").unlink()
    assert [value(strategy.start(grid_of([1, 1]), model(0), n).arrays) for n in (1, 3)] == [1, 3]


@pytest.mark.parametrize(
    "write", [lambda f: f.write(b"junk"), lambda f: np.savez(f, np.array([print]))]
)
def test_a_foreign_file_is_refused_and_never_unpickled(write, tmp_path):
    with (tmp_path / checkpoint.FILE).open("wb") as file:
        write(file)
    with pytest.raises(safl.SaflError, match="is not a checkpoint"):
        start(safl.FedSaSync(semiasync_deg=2, checkpoint_dir=tmp_path), grid_of([1, 1]))


def test_the_codec_keeps_types_and_stores_a_shared_model_once(tmp_path):
    weights = ArrayRecord({"w": Array(np.arange(10_000.0))})
    content = RecordDict({"arrays": weights, "config": ConfigRecord({"raw": b"\0", "list": [1.5]})})
    state = {
        (1, True): [content] * 50,
        2**63: {None, "x"},
        "scalar": np.float32(0.1),
        "inf": np.inf,
    }
    with (tmp_path / "state").open("wb") as file:
        codec.dump(state, file)
    loaded = codec.load(tmp_path / "state")
    assert loaded == state
    assert type(loaded["scalar"]) is np.float32
    assert (tmp_path / "state").stat().st_size < 2 * 80_000

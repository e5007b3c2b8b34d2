import math

from hypothesis import given
from hypothesis import strategies as st

import safl
from safl.seeds import keyed_rng
from tests.helpers import model, toy_app, value


@given(
    nodes=st.integers(2, 8),
    degree=st.integers(1, 8),
    rounds=st.integers(1, 10),
    poll=st.sampled_from([0, 0.05, 0.7, 3]),
    fraction=st.sampled_from([0.3, 0.6, 1]),
    silence=st.sampled_from([0, 0, 0.2]),
    seed=st.integers(0, 10**6),
)
def test_invariants(nodes, degree, rounds, poll, fraction, silence, seed):
    def latency(client, task):
        rng = keyed_rng(seed, "test", client, task)
        return math.inf if rng.random() < silence else min(rng.exponential(1 + client), 30)

    degree, timeout, computed = min(degree, nodes), 40, []
    app = toy_app(lambda client, weight: computed.append(client) or weight + 1)
    strategy = safl.FedSaSync(
        semiasync_deg=degree, polling_interval=poll, fraction_train=fraction, seed=seed
    )
    result = strategy.start(safl.VirtualGrid(app, nodes, latency), model(0), rounds, timeout)
    tasks, table = result.updates, result.rounds.set_index("round")
    tasks["freed_at"] = tasks["arrived_at"].fillna(tasks["sent_at"] + timeout)
    used = tasks.query("outcome == 'aggregated'")

    # No node has two tasks.
    previous_end = tasks.groupby("client")["freed_at"].shift()
    assert not (tasks["sent_at"] < previous_end - 1e-6).any()
    # Each reply counts once, and none is lost.
    assert sorted(computed) == sorted(used["client"])
    assert set(tasks["outcome"]) <= ({"aggregated", "timeout"} if silence else {"aggregated"})
    counted = used.groupby("aggregated_round").size().reindex(table.index, fill_value=0)
    assert counted.tolist() == table["updates"].tolist()
    # Time never runs backwards, and a reply is seen at the first poll after it is ready.
    assert table["time"].is_monotonic_increasing
    assert (
        (used["arrived_at"] - used["sent_at"] - used["duration"]).between(-1e-5, poll + 1e-5).all()
    )
    assert (used["arrived_at"] <= used["aggregated_round"].map(table["time"])).all()
    assert (used["staleness"] == used["aggregated_round"] - used["sent_round"]).all()
    assert (used["staleness"] >= 0).all()
    # A round ends short of M only when nobody is left to wait for.
    for number, short in table[table["updates"] < degree].iterrows():
        assert (tasks[tasks["sent_round"] <= number]["freed_at"] <= short["time"] + 1e-6).all()

    # The tables alone give the model.
    versions = [0.0]
    for number in table.index:
        bases = [
            versions[sent - 1] for sent in used[used["aggregated_round"] == number]["sent_round"]
        ]
        versions.append(sum(bases) / len(bases) + 1 if bases else versions[-1])
    assert math.isclose(value(result.arrays), versions[-1], rel_tol=1e-5)

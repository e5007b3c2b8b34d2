"""Replays a real run's delays on the virtual clock."""

from safl.experiments.experiment import Experiment
from safl.fleet.file import parse_fleet
from safl.store.record import Run

SUPERNODE_POLL_SECONDS = 3.0  # fixed in Flower's SuperNode

_IN_OBSERVED_TIMES = (
    *("client_rate_std", "batches_per_second", "link_mbps", "offline_prob", "drift_std"),
    *("drifting_slow", "fleet", "fleet_spells", "down_mbps", "up_mbps"),
)


def replay(run: Run) -> Experiment:
    """`run`'s experiment on the virtual clock, with the task and server times that it saw."""
    real = run.experiment
    node_poll = SUPERNODE_POLL_SECONDS if real.runtime == "supernodes" else real.node_poll_seconds
    return real.replace(
        runtime="virtual",
        fleet_seconds=tuple(parse_fleet(run.updates.to_csv(index=False), node_poll).values()),
        node_poll_seconds=node_poll,
        evaluation_seconds=round(_pause_between_rounds(run), 6),
        polling_interval=round(real.polling_interval + _seconds_per_pull(run), 6),
        number_slow=0,
        startup_seconds=0,
        # The observed times have all of these in them already.
        **{name: Experiment.model_fields[name].default for name in _IN_OBSERVED_TIMES},
    )


def _pause_between_rounds(run: Run) -> float:
    """Before it sends again, a real server also saves its tables and asks for its nodes."""
    first_sent = run.updates.groupby("sent_round")["sent_at"].min()
    gaps = first_sent - run.rounds.set_index("round")["time"].shift()
    return run.rounds["server_seconds"].mean() + (gaps.median() if gaps.count() else 0.0)


def _seconds_per_pull(run: Run) -> float:
    """A real server's polls are that much further apart, so more replies share a round."""
    polls = run.rounds["polls"].sum()
    return run.rounds["pull_seconds"].sum() / polls if polls else 0.0

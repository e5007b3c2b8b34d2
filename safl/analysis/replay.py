"""Replays a real run's delays on the virtual clock, and measures how well that predicts."""

import pandas as pd

from safl.analysis.runs import Runs
from safl.experiments.experiment import Experiment
from safl.fleet.file import parse_fleet
from safl.runs.runner import run as run_one
from safl.store.record import Run

SUPERNODE_POLL_SECONDS = 3.0  # fixed in Flower's SuperNode

_IN_OBSERVED_TIMES = (
    *("client_rate_std", "batches_per_second", "link_mbps", "offline_prob", "drift_std"),
    "drifting_slow",
)

# The most that the total time may be off, in percent.
LIMITS = {"replay": 5, "prediction": 10}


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


def round_times(runs: Runs) -> pd.DataFrame:
    """When each round of each real run ended, and when the virtual clock says that it does.

    `source` is `real`; `nominal`, from the experiment's fleet; `replay`, from that run's delays;
    or `prediction`, from the delays of the runs with another M (`delays_of`) on that runtime.
    """

    def times(real: Run) -> pd.DataFrame:
        degree = {"name": real.experiment.name, "semiasync_deg": real.experiment.semiasync_deg}
        found = {("real", ""): real, ("nominal", ""): _timing_of(real.experiment)}
        for donor in (run for run in runs if run.experiment.replace(**degree) == real.experiment):
            source = "replay" if donor is real else "prediction"
            found[source, f"M = {donor.experiment.degree}"] = _timing_of(
                replay(donor).replace(**degree)
            )
        return pd.concat(
            run.rounds[["round", "time"]].assign(source=source, delays_of=delays_of)
            for (source, delays_of), run in found.items()
        ).assign(runtime_name=real.experiment.runtime)

    table = (
        runs.lines("runtime", "number_slow").join(times).drop(columns="runtime", errors="ignore")
    )
    table = table.rename(columns={"runtime_name": "runtime"})
    return table[
        ["runtime", "number_slow", "strategy", "run_id", "source", "delays_of", "round", "time"]
    ]


def fidelity(runs: Runs) -> pd.DataFrame:
    """Each virtual run's total time against the real one's, and whether it is within its limit."""
    times = round_times(runs)
    keys = ["runtime", "number_slow", "strategy", "run_id"]
    ends = times.groupby([*keys, "source", "delays_of"], sort=False)["time"]
    totals = ends.agg(total="max", before_last=lambda time: time.nlargest(2).min()).reset_index()
    real = totals.query("source == 'real'").drop(columns=["source", "delays_of"])
    both = real.merge(totals.query("source != 'real'"), on=keys, suffixes=("_real", ""))
    table = both[[*keys, "source", "delays_of"]].assign(
        real_seconds=both["total_real"],
        virtual_seconds=both["total"],
        error_before_last_round_pct=100 * (both["before_last"] / both["before_last_real"] - 1),
        error_pct=100 * (both["total"] / both["total_real"] - 1),
    )
    table["limit_pct"] = table["source"].map(LIMITS)
    within = (table["error_pct"].abs() <= table["limit_pct"]).map(
        {True: "within", False: "outside"}
    )
    return table.assign(verdict=within.where(table["limit_pct"].notna()))


def finding(runs: Runs) -> str:
    judged = fidelity(runs).dropna(subset="verdict")
    return " ".join(
        f"On `{runtime}`, {(rows['verdict'] == 'within').sum()} of {len(rows)} {source}s are "
        f"within {LIMITS[source]}%; the worst is {rows['error_pct'].abs().max():.1f}% off."
        for (runtime, source), rows in judged.groupby(["runtime", "source"], sort=False)
    )


def _timing_of(experiment: Experiment) -> Run:
    return run_one(experiment.replace(runtime="virtual", train=False))

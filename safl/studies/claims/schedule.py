"""Claims about pace, participation and staleness, which need no training to test."""

from functools import partial

import pandas as pd

from safl.studies.claims.claim import Claim, Finding, claim, near, over_fedavg, paired, rows, span

CLAIMS: list[Claim] = []
states = partial(claim, CLAIMS)


@states(
    "P2r",
    "preprint",
    "convergence_preprint_rounds",
    "The authors' logs: round lengths and updates per round.",
    "3.5 s for M ≤ F, with F and 10 updates in turn; otherwise 6.5 s and 10 updates",
)
def rounds_match_the_logs(means: pd.DataFrame) -> Finding:
    """Each mean round is within 3% of the usual logged one, with its fewest and most updates."""
    logged = rows(means, "published_round_seconds > 0")
    same = (logged["fewest_updates"] == logged["published_fewest_updates"]) & (
        logged["most_updates"] == logged["published_most_updates"]
    )
    holds = same.all() and near(
        logged["round_seconds"] / logged["published_round_seconds"], 1, 0.03
    )
    small, large = (rows(logged, side)["round_seconds"] for side in ("M <= F", "M > F"))
    ours = f"{span(small)} s and {span(large)} s; updates match in {same.sum()} of {len(same)}"
    return holds, ours, {"M ≤ F": small, "M > F": large}


@states(
    "P3",
    "fairness",
    "fairness_shares",
    "Semi-asynchrony reduces idle time.",
    "stated, not measured",
)
def less_idle_time(means: pd.DataFrame) -> Finding:
    """With slow clients, the mean idle share is below FedAvg's for every M ≤ F."""
    pairs = paired(means, "idle_share", "number_slow > 0 and M <= F", "fedavg", ["number_slow"])
    ours = (
        f"{span(pairs['value'], '.0%')} of the run, against FedAvg's {span(pairs['base'], '.0%')}"
    )
    return (
        (pairs["value"] < pairs["base"]).all(),
        ours,
        {"share": pairs["value"], "FedAvg's": pairs["base"]},
    )


@states(
    "3a",
    "article",
    "convergence_article_loss",
    "M ≤ F runs at the fast clients' pace, and above F the server stalls.",
    "FedAvg's round: 1.8 s with no slow clients, 6.1 s with some",
)
def pace_of_the_fast(means: pd.DataFrame) -> Finding:
    """With slow clients, no M ≤ F has rounds 10% longer than FedAvg's without any, and every
    M > F has longer rounds than that FedAvg."""
    pace = rows(means, "fedavg and number_slow == 0")["round_seconds"].mean()
    small = rows(means, "number_slow > 0 and M <= F")["round_seconds"]
    large = rows(means, "M > F")["round_seconds"]
    ours = f"{span(small)} s for M ≤ F and {span(large)} s above; {pace:.2f} s with no slow clients"
    return (
        (small <= 1.1 * pace).all() and (large > pace).all(),
        ours,
        {"M ≤ F": small, "M > F": large},
    )


@states(
    "5",
    "fairness",
    "fairness_participation",
    "IID participation is even within a speed group and lower at smaller M; the slow group's "
    "falls sharply once M ≤ F.",
    "shown in heatmaps",
)
def even_within_groups(means: pd.DataFrame) -> Finding:
    """Jain's index within each group is at least 0.95; at every slow count, updates per round
    have a rank correlation with M of at least 0.8; and for M ≤ F, slow clients take part at most
    half as often as under FedAvg."""
    evenness = means[["jain_index_fast", "jain_index_slow"]].min(axis=None)
    trend = _trend_with_degree(means, "updates_per_round")
    slow = over_fedavg(means, "participation_slow", "number_slow > 0 and M <= F")
    holds = evenness >= 0.95 and (trend >= 0.8).all() and (slow <= 0.5).all()
    ours = (
        f"Jain's index at least {evenness:.3f}; correlation {span(trend)}; slow clients at "
        f"{span(slow, '.0%')} of FedAvg's"
    )
    return holds, ours, {"lowest index": evenness, "slow clients' share of FedAvg's": slow}


@states(
    "6a", "staleness", "staleness_totals", "A larger M lowers total staleness.", "shown in heatmaps"
)
def larger_degree_is_fresher(means: pd.DataFrame) -> Finding:
    """At every slow count, total staleness has a rank correlation with M of −0.8 or less."""
    trend = _trend_with_degree(means, "total_staleness")
    return (trend <= -0.8).all(), f"correlation {span(trend)}", {"correlation": trend}


@states(
    "6b",
    "staleness",
    "staleness_by_round",
    "Slow replies cause periodic spikes.",
    "shown in heatmaps",
)
def periodic_spikes(means: pd.DataFrame) -> Finding:
    """For M ≤ F, rounds with a slow reply sum at least twice the staleness of the others, and the
    gaps between them have a standard deviation below half their mean."""
    spiky = rows(means, "number_slow > 0 and M <= F")
    high, low = spiky["staleness_with_slow"], spiky["staleness_without_slow"]
    passed = (high >= 2 * low) & (spiky["slow_gap_sd"] < 0.5 * spiky["slow_gap_rounds"])
    ours = (
        f"true in {passed.sum()} of {len(passed)} settings; {span(high, '.1f')} against "
        f"{span(low, '.1f')}, every {span(spiky['slow_gap_rounds'], '.1f')} rounds"
    )
    return passed.all(), ours, {"with a slow reply": high, "without": low}


@states(
    "11a",
    "non_iid_schedule",
    "non_iid_shard_size",
    "Non-IID: small shards take part more often.",
    "shown in heatmaps",
)
def small_shards_take_part_more(means: pd.DataFrame) -> Finding:
    """For every M < F, fast clients' shard size and participation have a rank correlation of
    −0.5 or less."""
    skewed = rows(means, "data_distribution == 'dirichlet' and M < F")
    correlation = skewed["size_participation_correlation"]
    return (
        (correlation <= -0.5).all(),
        f"correlation {span(correlation)}",
        {"correlation": correlation},
    )


@states(
    "11b",
    "non_iid_schedule",
    "non_iid_staleness",
    "Non-IID: staleness spreads out, with lower peaks.",
    "shown in heatmaps",
)
def staleness_spreads_out(means: pd.DataFrame) -> Finding:
    """Averaged over M ≤ F with slow clients, more rounds have a stale update than under IID, and
    the peak of a round's summed staleness is lower."""
    these = "data_distribution == 'dirichlet' and number_slow > 0 and M <= F"
    share, peak = (
        paired(means, metric, these, "data_distribution == 'iid'", ["number_slow", "strategy"])[
            ["value", "base"]
        ].mean()
        for metric in ("stale_round_share", "peak_round_staleness")
    )
    holds = share["value"] > share["base"] and peak["value"] < peak["base"]
    ours = (
        f"{share['value']:.0%} of rounds against IID's {share['base']:.0%}; "
        f"peak {peak['value']:.1f} against {peak['base']:.1f}"
    )
    return holds, ours, {"peak over IID's": peak["value"] / peak["base"]}


def _trend_with_degree(means: pd.DataFrame, metric: str) -> pd.Series:
    """The rank correlation of `metric` with M, at each slow count."""
    rows(means, f"M > {means['M'].min()}")
    fleets = means.groupby("number_slow")
    return pd.Series(
        [fleet[["M", metric]].corr(method="spearman").iloc[0, 1] for _, fleet in fleets]
    )

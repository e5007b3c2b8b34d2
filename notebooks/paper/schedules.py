"""What the fairness and staleness notebooks share. Each function takes a table of means."""

import pandas as pd

from paper.claims import rows


def one_fleet(means: pd.DataFrame) -> pd.DataFrame:
    """The rows of one slow count: if possible a mixed fleet, with about a fifth of it slow."""
    shares = means["number_slow"] / means["num_clients"]
    chosen = min(shares, key=lambda share: (share in (0, 1), abs(share - 0.2)))
    return means[shares == chosen]


def beside_fedavg(fleet: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """The largest M that need not wait for a slow client, or else the smallest M; and FedAvg."""
    degrees = fleet.query("not fedavg").sort_values("M")
    quick = degrees.query("M <= F and M < num_clients")
    return quick.iloc[-1] if len(quick) else degrees.iloc[0], fleet.query("fedavg").iloc[0]


def trend_with_degree(means: pd.DataFrame, metric: str) -> pd.Series:
    """The rank correlation of `metric` with M, at each slow count."""
    rows(means, f"M > {means['M'].min()}")  # with a single M, a trend is not tested
    fleets = means.groupby("number_slow")
    return pd.Series(
        [fleet[["M", metric]].corr(method="spearman").iloc[0, 1] for _, fleet in fleets]
    )

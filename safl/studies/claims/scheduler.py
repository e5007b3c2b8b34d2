"""Claims about the server's own work, measured on the wall clock."""

from functools import partial

import pandas as pd

from safl.studies.claims.claim import (
    Claim,
    Finding,
    NotTested,
    claim,
    over_fedavg,
    rows,
    smallest_degree,
    span,
)

CLAIMS: list[Claim] = []
states = partial(claim, CLAIMS)


@states(
    "7a",
    "overhead",
    "scheduler_overhead_measures",
    "A smaller M polls less.",
    "no slow clients: 663 calls at M = 8, 1,887 for FedAvg",
)
def fewer_polls(means: pd.DataFrame) -> Finding:
    """At every slow count, the smallest M makes fewer polling calls than FedAvg."""
    ratios = over_fedavg(means, "polling_calls", smallest_degree(means))
    return (ratios < 1).all(), f"{span(ratios)} × FedAvg's calls", {"ratio": ratios}


@states(
    "7b",
    "overhead",
    "scheduler_overhead_measures",
    "Polling overhead stays at 0.4 to 0.6%.",
    "0.4 to 0.6%",
)
def small_overhead(means: pd.DataFrame) -> Finding:
    """With 20 clients, time in pulls rounds to 0.4 to 0.6% of waiting in every setting."""
    overhead = means["overhead_pct"]
    if (means["num_clients"] != 20).any():
        raise NotTested(
            f"A pull's cost depends on N, which is not 20 here (ours: {span(overhead)}%)."
        )
    return overhead.round(1).between(0.4, 0.6).all(), f"{span(overhead)}%", {"percent": overhead}


@states(
    "8",
    "overhead",
    "scheduler_overhead_measures",
    "A smaller M uses more server CPU.",
    "no slow clients: 23.4% at M = 8, 17.1% for FedAvg",
)
def more_cpu(means: pd.DataFrame) -> Finding:
    """At every slow count, the smallest M has a higher CPU share than FedAvg."""
    ratios = over_fedavg(means, "server_cpu_pct", smallest_degree(means))
    return (ratios > 1).all(), f"{span(ratios)} × FedAvg's share", {"ratio": ratios}


@states(
    "9",
    "overhead",
    "scheduler_overhead_measures",
    "With no slow clients a small M has the highest reply rate; with some, M ≤ F beats FedAvg's.",
    "14.2 a second at M = 8 against 10.6; with slow clients, 2.1 to 3.5 × FedAvg's",
)
def reply_rate(means: pd.DataFrame) -> Finding:
    """With no slow clients, the smallest M has the highest rate. With some, every M ≤ F has a
    higher rate than FedAvg."""
    even = rows(means, "number_slow == 0")
    best = even.loc[even["replies_per_second"].idxmax()]
    ratios = over_fedavg(means, "replies_per_second", "number_slow > 0 and M <= F")
    ours = f"highest for {best['strategy']}; with slow clients, {span(ratios, '.1f')} × FedAvg's"
    return best["M"] == even["M"].min() and (ratios > 1).all(), ours, {"ratio": ratios}

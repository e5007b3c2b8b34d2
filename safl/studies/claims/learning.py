"""Claims about loss and accuracy. F is the number of fast clients."""

from functools import partial

import pandas as pd

from safl.learning.catalog import CIFAR10, DATASETS, MNIST_5K
from safl.studies.claims.claim import (
    Claim,
    Finding,
    NotTested,
    claim,
    near,
    over_fedavg,
    paired,
    rows,
    smallest_degree,
    span,
)

CLAIMS: list[Claim] = []
states = partial(claim, CLAIMS)

EFFICIENCY, TIME = "loss_drop_per_second", "seconds_to_50pct_after_round_1"


def _cifar(means: pd.DataFrame) -> pd.DataFrame:
    """Its runs, with a time to 50% only where most seeds reached that."""
    cifar = means[means["dataset_name"] == CIFAR10]
    if cifar.empty:
        raise NotTested("It is about learning on CIFAR-10, which these runs did not train on.")
    return cifar.assign(**{TIME: cifar[TIME].where(2 * cifar[f"{TIME}_n"] > cifar["seeds"])})


@states(
    "P1",
    "preprint",
    "convergence_preprint_loss",
    "With no slow clients, every M is as efficient as FedAvg.",
    "1.00 to 1.06 × FedAvg",
)
def equal_without_stragglers(means: pd.DataFrame) -> Finding:
    """Every M's loss drop per second is within 10% of FedAvg's."""
    ratios = over_fedavg(means, EFFICIENCY, "number_slow == 0")
    return near(ratios, 1, 0.1), f"{span(ratios)} × FedAvg", {"ratio": ratios}


@states(
    "P2",
    "preprint",
    "convergence_preprint_loss",
    "With slow clients, M ≤ F keeps that efficiency, and M > F falls to FedAvg's.",
    "M ≤ F is about 1.8 × FedAvg",
)
def efficient_up_to_the_fast_count(means: pd.DataFrame) -> Finding:
    """M ≤ F is within 15% of its efficiency with no slow clients and of 1.8 × FedAvg's.
    M > F is within 15% of FedAvg's."""
    small = "number_slow > 0 and M <= F"
    pairs = paired(means, EFFICIENCY, small, "number_slow == 0", ["strategy"])
    kept, gain = pairs["value"] / pairs["base"], over_fedavg(means, EFFICIENCY, small)
    stalled = over_fedavg(means, EFFICIENCY, "M > F")
    holds = near(kept, 1, 0.15) and near(gain, 1.8, 0.15) and near(stalled, 1, 0.15)
    ours = (
        f"M ≤ F keeps {span(kept, '.0%')} and is {span(gain)} × FedAvg; M > F is {span(stalled)} ×"
    )
    return holds, ours, {"M ≤ F": gain, "M > F": stalled}


@states(
    "P2t",
    "preprint",
    "convergence_preprint_efficiency",
    "Tables 3 and 4: loss drop per second.",
    "30 cells, 0.0030 to 0.0158",
)
def tables_3_and_4(means: pd.DataFrame) -> Finding:
    """Every cell is within 10% of the published one."""
    cells = means[means["dataset_name"] != MNIST_5K].dropna(subset=f"published_{EFFICIENCY}")
    if cells.empty:
        raise NotTested("The tables are for CIFAR-10 and MNIST at full size.")
    ratios = cells[EFFICIENCY] / cells[f"published_{EFFICIENCY}"]
    within = ratios.between(0.9, 1.1).sum()
    ours = f"{within} of {len(cells)} cells within 10%; {span(ratios)} × published"
    by_data = {DATASETS[name].title: part for name, part in ratios.groupby(cells["dataset_name"])}
    return near(ratios, 1, 0.1), ours, by_data


@states(
    "1",
    "article",
    "convergence_article_accuracy",
    "M = N matches FedAvg.",
    "61.8% and 61.9% final accuracy",
)
def all_replies_is_fedavg(means: pd.DataFrame) -> Finding:
    """Final accuracy differs by at most 0.5 points. Here both run on one loop, so this holds by
    construction; the tests compare that loop with Flower's own FedAvg."""
    pairs = paired(
        means, "final_accuracy", "not fedavg and M == num_clients", "fedavg", ["number_slow"]
    )
    gap = 100 * (pairs["value"] - pairs["base"]).abs().max()
    return gap <= 0.5, f"they differ by at most {gap:.1f} points", {"points": gap}


@states(
    "2a",
    "article",
    "convergence_article_efficiency",
    "A smaller M is more efficient, but ends less accurate.",
    "M = 8: 2.2 to 5.7 × FedAvg's final loss per second; 52.5% against 61.9%",
)
def small_degree_trades_accuracy(means: pd.DataFrame) -> Finding:
    """At every slow count, the smallest M has a higher final loss per second than FedAvg (the
    article's efficiency, which rewards a worse loss) and ends at least 2 points lower."""
    means = _cifar(means)
    ratios = over_fedavg(means, "final_loss_per_second", smallest_degree(means))
    pairs = paired(means, "final_accuracy", smallest_degree(means), "fedavg", ["number_slow"])
    lost = 100 * (pairs["base"] - pairs["value"])
    holds = (ratios > 1).all() and (lost >= 2).all()
    ours = f"{span(ratios, '.1f')} × FedAvg's; {span(lost, '.1f')} points lower"
    return holds, ours, {"ratio": ratios, "points": lost}


@states(
    "2b",
    "article",
    "convergence_article_accuracy",
    "The time to 50% is flat for every M ≤ F.",
    "34 to 40 s",
)
def flat_time_to_target(means: pd.DataFrame) -> Finding:
    """Every M ≤ F reaches 50%, and the slowest takes at most 1.25 × as long as the fastest."""
    times = rows(_cifar(means), "M <= F")[TIME]
    holds = times.notna().all() and times.max() <= 1.25 * times.min()
    return holds, f"{span(times, '.0f')} s", {"seconds": times}


@states(
    "3b",
    "article",
    "convergence_article_accuracy",
    "Above F, the stall delays reaching 50%.",
    "4 slow: 36, 65 and 114 s at M = 16, 18 and 20",
)
def stall_delays_target(means: pd.DataFrame) -> Finding:
    """With 4 slow, M = 18 and 20 take within 25% of the published multiples of M = 16's time."""
    fleet = rows(_cifar(means), "number_slow == 4 and not fedavg")
    cells = pd.concat(rows(fleet, f"M == {degree}") for degree in (16, 18, 20))
    ratios = cells[TIME] / cells[f"published_{TIME}"]
    ours = ", ".join(cells[TIME].map("{:.0f}".format)) + " s"
    by_degree = dict(zip(cells["strategy"] + ":", cells[TIME], strict=True))
    return near(ratios / ratios.iloc[0], 1, 0.25), ours, by_degree


@states(
    "4",
    "article",
    "convergence_article_accuracy",
    "With no slow clients FedSaSync is like FedAvg. With some, M ≤ F reaches 50% about 3 × sooner.",
    "0.99 to 1.08 × FedAvg's time; 3.1 to 3.4 × sooner",
)
def three_times_sooner(means: pd.DataFrame) -> Finding:
    """With no slow clients, every M's time to 50% is within 15% of FedAvg's. With some, every
    M ≤ F is within 25% of 3 × sooner."""
    alike = over_fedavg(_cifar(means), TIME, "number_slow == 0")
    sooner = 1 / over_fedavg(_cifar(means), TIME, "number_slow > 0 and M <= F")
    holds = near(alike, 1, 0.15) and near(sooner, 3, 0.25)
    ours = f"{span(alike)} × FedAvg's time; {span(sooner, '.1f')} × sooner"
    return holds, ours, {"no slow clients": alike, "sooner": sooner}


@states(
    "10a",
    "non_iid",
    "non_iid_accuracy",
    "Non-IID curves are noisier, with the same trends.",
    "shown in figures",
)
def noisier_with_the_same_trends(means: pd.DataFrame) -> Finding:
    """For M < N, accuracy's mean absolute second difference is on average larger than under IID,
    and with slow clients M = F still reaches 50% sooner than FedAvg."""
    means, skewed = _cifar(means), "data_distribution == 'dirichlet'"
    these, those = f"{skewed} and M < num_clients", "data_distribution == 'iid'"
    pairs = paired(means, "accuracy_roughness", these, those, ["number_slow", "strategy"])
    noise = pairs["value"].mean() / pairs["base"].mean()
    sooner = 1 / over_fedavg(means, TIME, f"{skewed} and number_slow > 0 and M == F")
    holds = noise > 1 and (sooner > 1).all()
    ours = f"{noise:.1f} × as rough; M = F is {span(sooner, '.1f')} × sooner"
    return holds, ours, {"as rough": noise, "sooner": sooner}


@states(
    "10b",
    "non_iid",
    "non_iid_efficiency",
    "On non-IID data, a high M can lose to FedAvg.",
    "10 slow, M = 16: 173 s against 127 s",
)
def high_degree_can_lose(means: pd.DataFrame) -> Finding:
    """Some M between F and N takes at least 1.1 × FedAvg's time to 50%."""
    ratios = over_fedavg(
        _cifar(means), TIME, "data_distribution == 'dirichlet' and F < M < num_clients"
    )
    return ratios.max() >= 1.1, f"{span(ratios)} × FedAvg's time", {"highest": ratios.max()}


@states(
    "12",
    "scale",
    "scalability_accuracy",
    "100 clients show the same pattern.",
    "IID, to 50%: 210 to 252 s for M ≤ 85, and 394 s at 95",
)
def same_pattern_at_scale(means: pd.DataFrame) -> Finding:
    """Under IID, times to 50% for M ≤ 85 are within a factor of 1.25, and M = 95 takes at least
    1.4 × their mean."""
    iid = rows(_cifar(means), "data_distribution == 'iid'")
    low, high = rows(iid, "M <= 85")[TIME], rows(iid, "M == 95")[TIME]
    flat = low.notna().all() and low.max() <= 1.25 * low.min()
    ours = f"{span(low, '.0f')} s for M ≤ 85, and {span(high, '.0f')} s at 95"
    return flat and high.mean() >= 1.4 * low.mean(), ours, {"M ≤ 85:": low, "M = 95:": high}

"""SAFA's claims. Unless a rule says otherwise, it is judged under the authors' accounting."""

from functools import partial

import numpy as np
import pandas as pd

from safl.studies.claims.claim import Claim, Finding, claim, rows, span

CLAIMS: list[Claim] = []
states = partial(claim, CLAIMS)

_CELL = ["crash_prob", "fraction"]


def _by_protocol(
    runs: pd.DataFrame, metric: str, where: str, accounting: str = "authors"
) -> pd.DataFrame:
    chosen = rows(runs, f"accounting == '{accounting}' and {where}")
    for protocol in ("SAFA", "FedAvg", "FedCS"):
        rows(chosen, f"protocol == '{protocol}'")
    return chosen.pivot_table(metric, ["task", *_CELL], "protocol")


def _speed_up(
    runs: pd.DataFrame, baseline: str, where: str, accounting: str = "authors"
) -> pd.Series:
    lengths = _by_protocol(runs, "round_seconds", where, accounting)
    return lengths[baseline] / lengths["SAFA"]


def _reaches(**baselines: tuple[pd.Series, float]) -> Finding:
    """Takes each baseline's speed-ups, and the published one."""
    holds = all((ratios >= 0.75 * published).all() for ratios, published in baselines.values())
    found = {name: ratios for name, (ratios, _) in baselines.items()}
    return holds, " and ".join(f"{span(ratios, '.1f')}×" for ratios in found.values()), found


_TASK_2 = "task == 2 and crash_prob == 0.5 and fraction == 0.1"


@states(
    "S1",
    "safa timing",
    "safa_speed_up",
    "On Task 1 at C = 0.1, SAFA halves FedAvg's round.",
    "2.1 to 2.2×",
)
def task_1_rounds(runs: pd.DataFrame) -> Finding:
    """At every crash probability, the speed-up is at least three quarters of 2.1."""
    return _reaches(FedAvg=(_speed_up(runs, "FedAvg", "task == 1 and fraction == 0.1"), 2.1))


@states(
    "S2a",
    "safa timing",
    "safa_speed_up",
    "On Task 2, SAFA's round is up to 27 times shorter than FedAvg's and 6 times than FedCS's.",
    "27.5× and 6.3× at crash probability 0.5, C = 0.1",
)
def task_2_rounds(runs: pd.DataFrame) -> Finding:
    """In that cell, each speed-up is at least three quarters of the published one."""
    return _reaches(
        FedAvg=(_speed_up(runs, "FedAvg", _TASK_2), 27.5),
        FedCS=(_speed_up(runs, "FedCS", _TASK_2), 6.3),
    )


@states(
    "S2b",
    "safa timing",
    "safa_speed_up",
    "A real server gets that speed-up too.",
    "implied; not measured",
)
def task_2_rounds_for_real(runs: pd.DataFrame) -> Finding:
    """As S2a, but on our server loop, where a crash gives an error reply."""
    ratios = [_speed_up(runs, baseline, _TASK_2, "real") for baseline in ("FedAvg", "FedCS")]
    return _reaches(FedAvg=(ratios[0], 27.5), FedCS=(ratios[1], 6.3))


@states(
    "S3",
    "safa timing",
    "safa_speed_up",
    "On Task 3, SAFA's round is up to 7.7 times shorter than FedAvg's and 3.7 times than FedCS's.",
    "7.7× at crash probability 0.7, C = 0.1; 3.7× at 0.1, C = 0.3",
)
def task_3_rounds(runs: pd.DataFrame) -> Finding:
    """In those cells, each speed-up is at least three quarters of the published one."""
    fedavg = _speed_up(runs, "FedAvg", "task == 3 and crash_prob == 0.7 and fraction == 0.1")
    fedcs = _speed_up(runs, "FedCS", "task == 3 and crash_prob == 0.1 and fraction == 0.3")
    return _reaches(FedAvg=(fedavg, 7.7), FedCS=(fedcs, 3.7))


@states(
    "S4",
    "safa timing",
    "safa_metrics",
    "On Task 3, SAFA wastes under 4% of its clients' work.",
    "up to 4.3%",
)
def little_waste(runs: pd.DataFrame) -> Finding:
    """Futility is under 4% in every cell."""
    futility = _by_protocol(runs, "futility", "task == 3")["SAFA"]
    return (
        (futility < 0.04).all(),
        f"{span(100 * futility, '.1f')}%",
        {"highest percent": 100 * futility.max()},
    )


@states(
    "S5",
    "safa timing",
    "safa_metrics",
    "The share of clients in a round's mean is min(C, 1 − cr) for SAFA, and C (1 − cr) for FedAvg.",
    "the formulas, as we recall them",
)
def effective_updates(runs: pd.DataFrame) -> Finding:
    """On Tasks 2 and 3, every cell is within 0.05 of its formula."""
    found = _by_protocol(runs, "effective_update_ratio", "task > 1").reset_index()
    fraction, alive = found["fraction"], 1 - found["crash_prob"]
    gaps = [found["SAFA"] - np.minimum(fraction, alive), found["FedAvg"] - fraction * alive]
    safa, fedavg = (gap.abs().max() for gap in gaps)
    return (
        max(safa, fedavg) <= 0.05,
        f"at most {safa:.3f} and {fedavg:.3f} off",
        {"SAFA": safa, "FedAvg": fedavg},
    )


@states(
    "S6",
    "safa training",
    "safa_accuracy",
    "On Task 1, SAFA is as accurate as the baselines, and more so with a small C and many crashes.",
    "0.640 to 0.643 in every cell; FedAvg falls to 0.376",
)
def task_1_accuracy(runs: pd.DataFrame) -> Finding:
    """SAFA's best accuracy is nowhere over 0.01 below FedAvg's or FedCS's, and somewhere 0.02
    above both."""
    best = _by_protocol(runs, "best_accuracy", "task == 1")
    lead = best["SAFA"] - best[["FedAvg", "FedCS"]].max(axis=1)
    ours = f"SAFA {span(best['SAFA'], '.3f')}; FedAvg {span(best['FedAvg'], '.3f')}"
    return lead.min() >= -0.01 and lead.max() >= 0.02, ours, dict(best[["SAFA", "FedAvg"]])


def _all_reach(runs: pd.DataFrame, task: int, accuracy: float) -> Finding:
    best = _by_protocol(runs, "best_accuracy", f"task == {task}")[["SAFA", "FedAvg", "FedCS"]]
    ours = "; ".join(f"{name} {span(100 * best[name], '.1f')}%" for name in best)
    return (best >= accuracy).all(axis=None), f"{ours} ({len(best)} of 20 cells)", dict(100 * best)


@states(
    "S7",
    "safa training",
    "safa_accuracy",
    "On Task 2, all three protocols reach 96 to 98%.",
    "FedAvg falls to 88.2%",
)
def task_2_accuracy(runs: pd.DataFrame) -> Finding:
    """Best accuracy is at least 96% in every cell that was trained."""
    return _all_reach(runs, 2, 0.96)


@states(
    "S8",
    "safa training",
    "safa_accuracy",
    "On Task 3, all three protocols exceed 99%.",
    "one cell has 97.8%",
)
def task_3_accuracy(runs: pd.DataFrame) -> Finding:
    """Best accuracy is at least 99% in every cell that was trained."""
    return _all_reach(runs, 3, 0.99)


@states(
    "S9",
    "safa lag",
    "safa_lag_tolerance",
    "A larger lag tolerance sends fewer models and mixes more versions, with as many updates.",
    "from τ = 1 to 10 at crash probability 0.7, C = 0.5: SR 0.58 to 0.31, VV 0.05 to 1.47",
)
def lag_tolerance(runs: pd.DataFrame) -> Finding:
    """In every cell, from the smallest τ to the largest, SR falls, VV rises, and EUR moves by
    under 0.05."""
    chosen = rows(runs, "accounting == 'authors'")
    smallest = chosen["lag_tolerance"].min()
    largest = rows(chosen, f"lag_tolerance > {smallest}")["lag_tolerance"].max()
    metrics = ["sync_ratio", "version_variance", "effective_update_ratio"]
    table = chosen.groupby(["lag_tolerance", *_CELL])[metrics].mean()
    sr, vv, eur = ((table.loc[largest] - table.loc[smallest])[metric] for metric in metrics)
    holds = (sr < 0).all() and (vv > 0).all() and (eur.abs() < 0.05).all()
    ours = f"SR {span(sr, '+.2f')}; VV {span(vv, '+.2f')}; EUR {span(eur, '+.2f')}"
    return holds, ours, {"SR": sr, "VV": vv, "EUR": eur}


@states(
    "S10",
    "safa bias",
    "safa_bias",
    "With a middling C, SAFA favours fast clients less than FedAvg does.",
    "a bias of 0.53 against FedAvg's 1, by the formula as we recall it",
)
def less_bias(table: pd.DataFrame) -> Finding:
    """In case 2, the simulated bias of the last round is below 1."""
    last = rows(table, "case == 2").iloc[-1]
    bias = last["simulation"]
    return bias < 1, f"{bias:.2f}; our formula gives {last['derived']:.2f}", {"bias": bias}

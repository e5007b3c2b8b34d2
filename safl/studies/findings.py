"""What the runs show that the FedSaSync papers do not."""

import math

import pandas as pd
import seaborn as sns

from safl.analysis.intervals import geometric
from safl.analysis.metrics import Runs, over_seeds, time_column
from safl.analysis.style import COLOURS, Plot, panels, paper_style


def _gains(runs: Runs) -> pd.DataFrame:
    """For each polling interval and seed, the largest M's round over the smallest M's."""
    summary = runs.summary().assign(polling_interval=[r.experiment.polling_interval for r in runs])
    lengths = summary.pivot_table("round_seconds", ["polling_interval", "run_id"], "semiasync_deg")
    return (lengths.iloc[:, -1] / lengths.iloc[:, 0]).rename("gain").reset_index()


@paper_style()
def gain_by_polling(runs: Runs) -> Plot:
    figure, (panel,) = panels(1, size=(4.2, 2.6))
    gains = _gains(runs)
    sns.scatterplot(gains, x="polling_interval", y="gain", color=COLOURS[0], ax=panel)
    panel.axhline(1, color="0.6", lw=0.6)
    degree = min(run.experiment.degree for run in runs)
    label = f"FedAvg's round length\nover M = {degree}'s"
    panel.set(xlabel="Polling interval (s)", ylabel=label, ylim=(0, None))
    return Plot(figure, gains)


def polling(runs: Runs) -> str:
    gains = _gains(runs).set_index("run_id").groupby("polling_interval")["gain"].apply(geometric)

    def at(interval: float) -> str:
        return "{:.2f} [{:.2f}, {:.2f}]".format(*gains[interval])

    first, longest = min(runs, key=lambda run: run.experiment.degree).experiment, gains.index.max()
    return (
        f"With {first.number_slow} slow clients and the preprint's poll of 3 s, FedAvg's round is "
        f"{at(3)} times as long as M = {first.degree}'s. At the article's 0.05 s it is {at(0.05)} "
        f"times, and at {longest:g} s {at(longest)}. The clients are the same in each."
    )


def efficiency_column(runs: Runs) -> str:
    """On the first data set, with the number of slow clients that is nearest to 4."""
    data = next(iter(runs.by_data().values()))
    means, time = over_seeds(data.summary([0.5])), time_column(0.5)
    slow = min(means["number_slow"].unique(), key=lambda count: (not count, abs(count - 4)))
    fleet = means[means["number_slow"] == slow].set_index("strategy")
    best, soonest = (
        fleet.loc[fleet["final_loss_per_second"].idxmax()],
        fleet.sort_values(time).iloc[0],
    )
    speed = -fleet[["final_loss_per_second", "total_seconds"]].corr("spearman").iloc[0, 1]
    untrained = math.log(len(data[0].experiment.dataset.rows_per_class)) / best["final_loss"]

    def about(row: pd.Series) -> str:
        reached = (
            f"in {row[time]:.0f} s" if row[f"{time}_n"] == row["seeds"] else "not in every seed"
        )
        return f"{row.name}, which reaches 50% {reached} and ends at {row['final_accuracy']:.1%}"

    return (
        "The article's efficiency is the final loss over the total time, so it rewards a short run "
        f"and a high loss. With {slow} slow clients on {data[0].data_title}, its rank correlation "
        f"with 1 / total time is {speed:.2f}. It is highest for {about(best)}. Soonest is "
        f"{about(soonest)}. A model that guesses, on the former's schedule, would score "
        f"{untrained:.1f} times as high."
    )

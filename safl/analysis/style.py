"""One look for every figure: colour-blind safe, sized for a page, with units on the axes."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

LABELS = {
    "accuracy": "Accuracy (fraction correct)",
    "loss": "Loss (cross-entropy, nats)",
    "round_seconds": "Round length (s)",
    "slow_update_share": "Slow clients' share\nof updates",
    "jain_index": "Jain's index",
    "idle_share_fast": "Fast clients' idle time\n(share of the run)",
    "idle_share_slow": "Slow clients' idle time\n(share of the run)",
    "total_staleness": "Total staleness (rounds)",
    "mean_staleness": "Mean staleness (rounds)",
    "fresh_updates_per_second": "Fresh updates per second",
    "idle_share": "Idle time\n(share of the run)",
    "oldest_update": "Oldest update (rounds)",
    "peak_round_staleness": "Highest sum in\none round (rounds)",
    "polling_calls": "Polling calls (per run)",
    "overhead_pct": "Time in pulls\n(% of waiting)",
    "server_cpu_pct": "Server CPU\n(% of waiting)",
    "replies_per_second": "Replies per second\nof waiting",
}
SPLITS = {"iid": "IID", "dirichlet": "Dirichlet", "gaussian": "Gaussian"}
COLOURS = sns.color_palette("colorblind")


class Plot(NamedTuple):
    figure: Figure
    numbers: pd.DataFrame  # what the figure shows


@contextmanager
def paper_style() -> Iterator[None]:
    ours: Any = {"axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42}
    with sns.axes_style("ticks"), sns.plotting_context("paper"), mpl.rc_context(ours):
        yield


def panels(
    count: int, columns: int = 3, size: tuple[float, float] = (2.9, 2.6), **sharing: Any
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, 2 if (count, columns) == (4, 3) else count)
    rows = math.ceil(count / columns)
    figure = Figure(figsize=(size[0] * columns + 1.1, size[1] * rows), layout="constrained")
    FigureCanvasAgg(figure)
    axes = list(figure.subplots(rows, columns, squeeze=False, **sharing).flat)
    for unused in axes[count:]:
        unused.remove()
    return figure, axes[:count]


def label_rows(axes: list[Axes], label: str) -> None:
    for panel in axes:
        if (place := panel.get_subplotspec()) and place.is_first_col():
            panel.set_ylabel(label)


def log_if_wide(axes: list[Axes], values: pd.Series) -> None:
    """Otherwise a loss that falls tenfold hides where its curves end."""
    if values.max() > 10 * values.min() > 0:
        for panel in axes:
            panel.set_yscale("log")


def ordered_colours(names: Iterable[str]) -> dict[str, Any]:
    """Dark to light in the order given, as M and the slow count are ordered. FedAvg is black."""
    ordered = [name for name in dict.fromkeys(names) if name != "FedAvg"]
    steps = [0.08 + 0.7 * index / max(len(ordered) - 1, 1) for index in range(len(ordered))]
    return dict(zip(ordered, mpl.colormaps["viridis"](steps), strict=True)) | {"FedAvg": "black"}


def shared_legend(figure: Figure, axes: list[Axes]) -> None:
    entries: dict[str, Any] = {}
    for panel in axes:
        handles, labels = panel.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
        if own_legend := panel.get_legend():
            own_legend.remove()
    figure.legend(entries.values(), entries, loc="outside right center", frameon=False)

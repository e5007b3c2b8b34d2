"""One look for every figure: colour-blind safe, sized for a page, with units on the axes."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
import seaborn as sns
from matplotlib import pyplot
from matplotlib.figure import Figure

LABELS = {
    "accuracy": "Accuracy (fraction correct)",
    "loss": "Loss (cross-entropy, nats)",
    "train_loss": "Training loss",
    "step_size": "Size of the step (Euclidean)",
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
_MOST_DIFFERENT = (0, 1, 2, 4, 9, 3, 7)  # of those


class Plot(NamedTuple):
    figure: Figure
    numbers: pd.DataFrame  # what the figure shows

    def savefig(self, path: Path | str | io.BytesIO, **options: Any) -> None:
        """As Matplotlib's, but cropped, fine enough for print, and in fonts that journals take."""
        options = {"dpi": 300, "bbox_inches": "tight", **options}
        with paper_style():
            self.figure.savefig(path, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(image := io.BytesIO(), format="png", dpi=130)
        return image.getvalue()


@contextmanager
def paper_style() -> Iterator[None]:
    ours: Any = {"axes.spines.top": False, "axes.spines.right": False, "pdf.fonttype": 42}
    with sns.axes_style("ticks"), sns.plotting_context("paper"), mpl.rc_context(ours):
        yield


def colours_for(names: Iterable[str]) -> dict[str, Any]:
    """A clearly different colour for each name. Too many for that go from dark to light."""
    names = list(dict.fromkeys(names))
    if len(names) <= len(_MOST_DIFFERENT):
        return {name: COLOURS[i] for name, i in zip(names, _MOST_DIFFERENT, strict=False)}
    return dict(zip(names, sns.color_palette("viridis", len(names)), strict=True))


def full_names(table: pd.DataFrame) -> pd.Series:
    """Each row's `strategy`, with its name before a bare M: "FedSaSync, M = 16"."""
    is_bare = table["strategy"].str.startswith("M = ")
    return table["strategy"].mask(is_bare, table["name"].astype(str) + ", " + table["strategy"])


def wrapped(table: pd.DataFrame, column: str) -> dict[str, Any]:
    """A panel for each value of `column`, in rows that fit a page."""
    count = table[column].nunique()
    return {"col": column, "col_wrap": 2 if count == 4 else min(count, 3)}


def finished(grid: sns.FacetGrid, numbers: pd.DataFrame) -> Plot:
    grid.tight_layout()
    pyplot.close(grid.figure)  # or pyplot would keep it, and a notebook would show it twice
    return Plot(grid.figure, numbers)

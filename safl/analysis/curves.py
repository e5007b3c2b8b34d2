"""The figure of a comparison: a line for each contender, with its interval over seeds."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from safl.analysis.comparison import mean_curves
from safl.analysis.goal import measured_metric
from safl.analysis.style import LABELS, Plot, colours_for, finished, paper_style, wrapped
from safl.errors import SaflError, unknown

_ACROSS = {"time": "Time (s)", "round": "Round"}


@paper_style()
def curves(entries: pd.DataFrame, metric: str | None, x: str, target: float | None) -> Plot:
    """From the `entries` of `labels`, with a panel for each scenario."""
    if x not in _ACROSS:
        raise unknown("x", str(x), _ACROSS)
    if not (target is None or isinstance(target, Real)):
        raise SaflError(f"target is one number, such as 0.9, not {target!r}.")
    metric = measured_metric(entries["run"], metric)
    numbers = mean_curves(entries, metric, x)
    if numbers.empty:
        raise SaflError(f"No contender's seeds all have a {metric} over the same stretch of {x}.")
    colours = colours_for(entries["contender"])
    grid = sns.relplot(
        numbers,
        kind="line",
        x=x,
        y=metric,
        hue="contender",
        style="contender",
        hue_order=list(colours),
        style_order=list(colours),
        palette=colours,
        estimator=None,
        drawstyle="steps-post",  # a model holds until the next, as in the time to target
        **wrapped(numbers, "scenario"),
        height=2.6,
        aspect=1.15 if numbers["scenario"].nunique() > 1 else 1.6,
    )
    for scenario, panel in grid.axes_dict.items():
        if target is not None:
            panel.axhline(target, color="0.4", linewidth=0.7, linestyle=":")
        if x == "round":
            panel.xaxis.set_major_locator(MaxNLocator(7, integer=True))
        for contender, line in numbers[numbers["scenario"] == scenario].groupby("contender"):
            band = line[["low", "high"]].replace([-np.inf, np.inf], np.nan)
            look = {"color": colours[str(contender)], "alpha": 0.2, "linewidth": 0, "step": "post"}
            panel.fill_between(line[x], band["low"], band["high"], **look)
    shown = np.append(numbers[metric], [] if target is None else [target])
    grid.set(xlim=(0, None), **_y_axis(shown[np.isfinite(shown)], metric))
    label = "Loss" if metric == "loss" else LABELS.get(metric, metric.replace("_", " "))
    grid.set_titles("{col_name}").set_axis_labels(_ACROSS[x], label)
    grid.legend.set_title(None)
    for text in grid.legend.texts:
        text.set_parse_math(False)  # a name with dollars is still a name
    return finished(grid, numbers)


def _y_axis(values: NDArray[Any], metric: str) -> dict[str, Any]:
    """Fitted to the lines: over few seeds a band can be so wide that it would flatten them."""
    low, high = (values.min(), values.max()) if len(values) else (0, 1)
    if metric != "accuracy" and 0 < 100 * low < high:  # as when one contender diverges
        return {"yscale": "log", "ylim": (low / 2, high * 2)}
    room = 0.1 * (high - low) or 0.05
    top = min(high + room, 1.005) if metric == "accuracy" else high + room
    return {"ylim": (low - room if low < 0 else max(low - room, 0), top)}

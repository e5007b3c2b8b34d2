"""How a comparison is shown: on a screen, and in a paper."""

import html
import math
from typing import Any

import numpy as np
import pandas as pd

_HEADINGS = {
    "seconds": "Time to\ntarget (s)",
    "speedup": "Speed-up",
    "final_accuracy": "Final\naccuracy (%)",
    "final_loss": "Final\nloss",
    "client_seconds": "Client\ntime (s)",
    "models_sent": "Models\nsent",
    "seeds": "Seeds",
    "misses": "Misses",
    "diverged": "Diverged",
}
_TO_TARGET = ("seconds", "client_seconds", "models_sent")
_PARTIAL, _NONE = "†", "–"
_NOTE = f" {_PARTIAL} Of only those seeds that reached the target; for a speed-up, in both runs."
_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after a row's end, these would be its arguments
    | {_PARTIAL: r"\textsuperscript{\dag}", _NONE: "--"}
    | {"α": r"$\alpha$", "β": r"$\beta$", "η": r"$\eta$", "μ": r"$\mu$", "σ": r"$\sigma$"}
)


class Comparison(pd.DataFrame):
    """A DataFrame of numbers, which shows each estimate and its interval in one cell."""

    @property
    def _constructor(self) -> type[Comparison]:
        return Comparison

    @property
    def caption(self) -> str:
        is_partial = any(self._is_partial(name).any() for name in self.columns)
        return self.attrs.get("caption", "") + _NOTE * is_partial

    def to_latex(self, buf: Any = None, **options: Any) -> Any:
        """A table for LaTeX's booktabs. `options` are pandas', so a `caption` in them is LaTeX."""
        cells = self._cells().map(_stacked).rename(index=_escaped, columns=_stacked)
        layout = "l" * self.index.nlevels + "r" * cells.shape[1]
        # Narrow gaps let nine columns fit the width of a page.
        layout = "@{}" + r"@{\hspace{0.5em}}".join(layout) + "@{}"
        ours = {"caption": _escaped(self.caption), "column_format": layout, "multirow": False}
        return cells.to_latex(buf, **ours | {"escape": False} | options)

    def __repr__(self) -> str:
        return f"{self.as_text().to_string()}\n{self.caption}"

    def _repr_html_(self) -> str:
        return f"{self.as_text().to_html()}<p>{html.escape(self.caption)}</p>"

    def as_text(self) -> pd.DataFrame:
        return self._cells().map(_unbroken).rename(columns=_unbroken)

    def _cells(self) -> pd.DataFrame:
        folded = {"pairs", *(f"{name}_{end}" for name in self for end in ("low", "high"))}
        names = [name for name in self if name not in folded] or list(self)
        cells = {_HEADINGS.get(str(name), str(name)): self._texts(name) for name in names}
        return pd.DataFrame(cells, self.index.set_names([None] * self.index.nlevels))

    def _texts(self, name: Any) -> list[str]:
        if self[name].dtype.kind != "f":
            return list(map(str, self[name]))
        ends = [self.get(key, math.nan) for key in (name, f"{name}_low", f"{name}_high")]
        numbers = np.transpose(np.broadcast_arrays(*ends)) * (
            100 if name == "final_accuracy" else 1
        )
        rows = zip(numbers, self._is_partial(name).tolist(), strict=True)
        return [_estimate(value, low, high, is_partial) for (value, low, high), is_partial in rows]

    def _is_partial(self, name: Any) -> pd.Series:
        """Whether misses left a row's estimate with fewer seeds than were run."""
        if name == "speedup" and {"pairs", "seeds"} <= set(self):
            return self["pairs"].between(1, self["seeds"] - 1)
        if name in _TO_TARGET and "misses" in self:
            return (self["misses"] > 0) & self[name].notna()
        return pd.Series(False, self.index)


def _estimate(value: float, low: float, high: float, is_partial: bool) -> str:
    """To three significant digits, and the interval to the same place."""
    if not math.isfinite(value):
        return _NONE
    places = max(0, 2 - math.floor(math.log10(abs(value) or 1) + 1e-9))
    form = ".2e" if abs(value) >= 1e9 or places > 6 else f",.{places}f"
    interval = f"\n[{low:{form}}, {high:{form}}]" if low < high else ""
    return f"{value:{form}}{_PARTIAL * is_partial}{interval}"


def _unbroken(text: Any) -> str:
    return str(text).replace("\n", " ")


def _escaped(text: Any) -> str:
    return str(text).translate(_LATEX)


def _stacked(text: Any) -> str:
    """Two lines in one cell, with an interval in smaller type."""
    first, _, second = str(text).partition("\n")
    if not second:
        return _escaped(first)
    lines = _escaped(first) + r"\\" + r"\scriptsize " * second.startswith("[") + _escaped(second)
    return r"\begin{tabular}[t]{@{}r@{}}" + lines + r"\end{tabular}"

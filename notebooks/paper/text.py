"""Tables as text. Client names come from users' files, and stay text in a page or spreadsheet."""

import re
from typing import Any

import pandas as pd
from pandas.api.types import is_float

_NUMBER = r"([-+−]?[\d,.]+(e[-+]\d+)? ?[%×s]?)?"


def as_csv(table: pd.DataFrame) -> str:
    cells = table.copy()
    for name in table.select_dtypes("str"):
        cells[name] = table[name].str.replace(r"^([=+@-])", r"'\1", regex=True)
    return cells.to_csv(index=False, float_format="%.6g", lineterminator="\n")


def as_markdown(table: pd.DataFrame, escape: bool = True) -> str:
    """Numbers get four digits and stand to the right. Text stays as it is written."""
    cells = table.astype(object).map(_as_text)
    sides = [
        "right" if all(re.fullmatch(_NUMBER, cell) for cell in column) else "left"
        for column in cells.to_numpy().T
    ]
    if escape:
        cells = cells.replace(r"([\\`*_\[\]<>|$&~])", r"\\\1", regex=True)
    options = {"disable_numparse": True, "colalign": sides} if len(cells) else {}
    return cells.to_markdown(index=False, **options) + "\n"


def _as_text(value: Any) -> str:
    if pd.isna(value) is True:
        return ""
    if is_float(value):
        return format(value, ".0f" if abs(value) >= 1000 else "z.4g")
    return str(value)

"""Tables as text. Client names come from users' files, and stay text in a page or spreadsheet."""

import pandas as pd


def as_csv(table: pd.DataFrame) -> str:
    cells = _in_text_cells(table, r"^([=+@-])", r"'\1")
    return cells.to_csv(index=False, float_format="%.6g", lineterminator="\n")


def as_markdown(table: pd.DataFrame, escape: bool = True) -> str:
    cells = _in_text_cells(table, r"([\\`*_\[\]<>|$&~])", r"\\\1") if escape else table
    cells = cells.astype(object).where(cells.notna(), None)
    return cells.to_markdown(index=False, floatfmt=".4g", missingval="") + "\n"


def _in_text_cells(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    texts = table.select_dtypes("str")
    return table.assign(
        **{n: texts[n].str.replace(pattern, replacement, regex=True) for n in texts}
    )

"""A pytest plugin that makes nbval compare the numbers behind figures and tables.

Each such output carries its numbers as CSV in its plain text. Times and counts must agree.
What training yields may differ by a tolerance, because processors round differently.
Cells tagged `wall-clock`, or `chaotic` where rounding moves a time to a target, are compared for
shape only.
"""

import re
from io import StringIO

import numpy as np
import pandas as pd
from nbval.plugin import IPyNbCell

# Column pattern, absolute and relative tolerance. The first match applies.
TOLERANCES = [
    ("^published_", 0, 0),
    ("accuracy", 0.05, 0),
    ("^seconds_to_.*pct$", 6.2, 0),  # one round with slow clients
    ("loss_per_second|loss_drop|^ratio$", 0, 0.1),
    ("loss$", 0.25, 0),
    ("", 0, 1e-5),
]


def differences(new, stored, shape_only=False):
    if "\n" not in stored:  # a sentence
        return [] if shape_only or new == stored else [f"{stored!r} is now {new!r}"]
    new, stored = pd.read_csv(StringIO(new)), pd.read_csv(StringIO(stored))
    if list(new) != list(stored) or len(new) != len(stored):
        return [f"{len(stored)} rows of {list(stored)} are now {len(new)} rows of {list(new)}"]
    found = []
    for name in [] if shape_only else stored:
        if pd.api.types.is_numeric_dtype(stored[name]) and pd.api.types.is_numeric_dtype(new[name]):
            atol, rtol = next(rest for pattern, *rest in TOLERANCES if re.search(pattern, name))
            same = np.isclose(new[name], stored[name], rtol, atol, equal_nan=True)
        else:
            same = new[name].fillna("") == stored[name].fillna("")
        found += [
            f"{name}, row {row}: {stored[name][row]} is now {new[name][row]}"
            for row in np.flatnonzero(~same)
        ]
    return found


def _texts(outputs):
    """Progress bars go to stderr, and are left out."""
    return [
        output["text"] if "text" in output else output["data"]["text/plain"]
        for output in outputs
        if output.get("name") != "stderr"
    ]


def _compare_outputs(cell, test, ref):
    new, stored = _texts(test), _texts(ref)
    shape_only = not {"wall-clock", "chaotic"}.isdisjoint(cell.cell.metadata.get("tags", []))
    if len(new) != len(stored):
        cell.comparison_traceback = [f"{len(stored)} outputs are now {len(new)}"]
    else:
        pairs = zip(new, stored, strict=True)
        cell.comparison_traceback = [
            line for pair in pairs for line in differences(*pair, shape_only)
        ][:20]
    return not cell.comparison_traceback


IPyNbCell.compare_outputs = _compare_outputs

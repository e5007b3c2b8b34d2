"""A pytest plugin that makes nbval compare the numbers behind figures and tables.

Each such output carries its numbers as CSV in its plain text. Whatever is trained or timed comes
from the stored runs, so the numbers must agree to the digits shown.
"""

from io import StringIO

import numpy as np
import pandas as pd
import pytest
from nbval.plugin import IPyNbCell

from paper.options import Options


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item):
    """A notebook's kernel starts here. A run that is missing must fail it, and not be trained."""
    if not isinstance(item, IPyNbCell):
        return (yield)
    with Options(stored_only=True).in_environment():
        return (yield)


def differences(new, stored):
    if new == stored or "\n" not in stored:  # a sentence
        return [] if new == stored else [f"{stored!r} is now {new!r}"]
    new, stored = pd.read_csv(StringIO(new)), pd.read_csv(StringIO(stored))
    if list(new) != list(stored) or len(new) != len(stored):
        return [f"{len(stored)} rows of {list(stored)} are now {len(new)} rows of {list(new)}"]
    found = []
    for name in stored:
        if pd.api.types.is_numeric_dtype(stored[name]) and pd.api.types.is_numeric_dtype(new[name]):
            same = np.isclose(new[name], stored[name], rtol=2e-5, atol=1e-9, equal_nan=True)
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
    if len(new) != len(stored):
        cell.comparison_traceback = [f"{len(stored)} outputs are now {len(new)}"]
    else:
        pairs = zip(new, stored, strict=True)
        cell.comparison_traceback = [line for pair in pairs for line in differences(*pair)][:20]
    return not cell.comparison_traceback


IPyNbCell.compare_outputs = _compare_outputs

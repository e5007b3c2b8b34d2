"""scripts/mutate_strategies.py tries every change. These are a few that only one trial shows."""

import subprocess
import sys

import pytest

from safl.files import resource

CODE = """
import sys
import mutate_strategies as script
name, file, *wanted = sys.argv[1:]
script.CONTENDERS = [{"name": name}]
stored, (path,) = script.stored_records(), (p for p in script.FILES if p.stem == file)
print(script.verdict(path, script.ast.parse(path.read_text()), stored))
for tree, _, change in script.mutants(path):
    if change in wanted:
        print(script.verdict(path, tree, stored))
"""
MEAN = "sum((each.delta.astype(np.float64) for each in updates))"


@pytest.mark.parametrize(
    ("name", "file", "changes"),
    [
        ("AutoSaSync", "levelled", ["512 -> 640", "0.4 -> 0.32000000000000006"]),
        ("AREA", "rule", ["max -> min", "max -> min"]),
        ("FedSA", "fedsa", ["4.0 -> 3.2"]),
        ("FADAS", "fadas", [f"{MEAN} / len(updates) -> {MEAN} * len(updates)"]),
        ("SASAFL", "sasafl", ["2 -> 3"]),
    ],
)
def test_a_changed_constant_outdates_a_run_and_the_same_code_does_not(name, file, changes):
    command = [sys.executable, "-c", CODE, name, file, *changes]
    said = subprocess.check_output(command, cwd=resource("scripts"), text=True)
    assert said.splitlines() == ["missed", *["outdates a run"] * len(changes)]

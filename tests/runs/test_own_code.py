"""A user's code is judged by its text: any edit retrains, and nothing else does."""

import importlib
import os
import subprocess
import sys

import nbformat
import numpy as np
import papermill
import pytest

import safl
from safl.own_code.digest import digest

BASE = safl.Experiment(
    dataset_name="boston", num_clients=4, num_server_rounds=2, learning_rate=0.01
)
RULE = """
import dataclasses, enum, functools, threading, types
import numpy as np
import safl
LIMIT, TABLE, NAMES, LOCK = 101, {"k": [102]}, {"a", "b103"}, threading.Lock()
ARRAY, SPACE = np.array([104.0]), types.SimpleNamespace(size=105)
class Mode(enum.Enum):
    ON = 106
@dataclasses.dataclass
class Config:
    size: int = 107
def helper(x=108, *, y=109):
    return [z + 110 for z in (x, y)]
@functools.cache
def cached():
    return 111
def maker(n):
    return lambda: n
closure, partial, late = maker(112), functools.partial(max, 113), safl.staleness.polynomial(114)
class Parent(safl.UpdateRule):
    size = 115
    @property
    def limit(self):
        return 116
    @staticmethod
    def static():
        return 117
class Mine(Parent):
    def __init__(self, k=118, **keywords):
        super().__init__(**keywords)
    def change(self, model, updates):
        if self.roster.now > 119:
            with LOCK:
                print(LIMIT, TABLE, NAMES, ARRAY, SPACE, Mode, Config)
                print(helper, cached, closure, partial, late)
        return updates[0].delta
"""
MODEL = """
import torch
from torch import nn
SCALE = torch.tensor(101.0)
class Net(nn.Linear):
    def __init__(self):
        super().__init__(12, 1)
        self.weight.register_hook(lambda gradient: gradient.clamp(-102, 102))
    def forward(self, rows):
        return super().forward(rows.clamp(max=SCALE))
    def accuracy(self, outputs, targets):
        return outputs[:, 0] < 103
torch.manual_seed(104)
module = Net()
"""


def defined(source, name):
    """As a notebook's cell does."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names[name]


def finished_at(store, **code):
    return safl.sweep(BASE.replace(**code), store=store, workers=1)[0].provenance["finished_at"]


@pytest.mark.parametrize("number", range(101, 120))
def test_an_edit_to_anything_that_a_rule_reaches_shows(number):
    first, again = (digest(defined(RULE, "Mine")) for _ in range(2))
    assert first == again != digest(defined(RULE.replace(str(number), "999"), "Mine"))


@pytest.mark.parametrize(
    ("setting", "source", "name", "number"),
    [
        ("name", RULE, "Mine", 119),
        *[("model", MODEL, "Net", number) for number in (101, 102, 103)],
        *[("model", MODEL, "module", number) for number in (102, 104)],
    ],
    ids=lambda value: str(value)[:6].strip(),
)
def test_an_edit_retrains_and_a_rerun_does_not(setting, source, name, number, tmp_path):
    versions = [source, "# a remark\n" + source, source.replace(str(number), "999")]
    first, again, edited = (finished_at(tmp_path, **{setting: defined(v, name)}) for v in versions)
    assert first == again < edited


def test_what_a_model_or_a_rule_reads_as_it_is_built_counts(tmp_path, monkeypatch):
    class Mine(safl.FedBuff):
        def reset(self):
            self.limit = os.getenv("LIMIT")

    times = []
    for limit in "112":
        monkeypatch.setenv("LIMIT", limit)
        times.append(finished_at(tmp_path, name=Mine))
    assert times[0] == times[1] < times[2]


def test_code_that_may_reach_anything_is_always_retrained():
    source = "def mine():\n    return globals()['anything']"
    assert digest(defined(source, "mine")) != digest(defined(source, "mine"))


def test_a_new_process_and_a_new_kernel_reuse_the_run(tmp_path):
    sweep = f"safl.sweep(safl.{BASE!r}, name=[Mine], model=[Net], store={str(tmp_path / 's')!r})"
    (tmp_path / "study.py").write_text(RULE + MODEL + sweep)
    subprocess.run([sys.executable, "study.py"], cwd=tmp_path, check=True)
    (file,) = tmp_path.glob("s/*/run.json")
    first = file.read_text()
    cells = list(map(nbformat.v4.new_code_cell, [MODEL, RULE, sweep, RULE, sweep]))
    notebook = nbformat.v4.new_notebook(cells=cells)
    papermill.execute_notebook(notebook, None, kernel_name="python3", language="python")
    assert file.read_text() == first


@pytest.mark.parametrize("importing", ["import steps\n{}", "{}\n        import steps"])
def test_warm_workers_run_the_edited_file(importing, tmp_path, monkeypatch):
    header = "class Mine(safl.UpdateRule):\n    def change(self, model, updates):"
    source = f"import safl\n{importing.format(header)}\n        return 0 * model + steps.SIZE"
    (tmp_path / "rule.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    losses = []
    for size in ("0.0", "0.25", "0.0"):
        (tmp_path / "steps.py").write_text(f"SIZE = {size}")
        importlib.reload(importlib.import_module("steps"))
        runs = safl.sweep(BASE, name=["rule:Mine"], run_id=[1, 2], store=tmp_path / "s", workers=2)
        assert runs[0].rounds.equals(safl.run(runs[0].experiment, workers=1).rounds)
        losses.append(runs[0].rounds["loss"].iloc[-1])
    assert losses[0] == losses[2] != losses[1]
    del sys.modules["rule"], sys.modules["steps"]


def test_runs_share_neither_a_rules_class_state_nor_its_draws(tmp_path):
    class Mine(safl.UpdateRule):
        seen = []  # noqa: RUF012

        def change(self, model, updates):
            self.seen.append(np.random.rand())  # noqa: NPY002
            return updates[0].delta * sum(self.seen)

    runs = safl.sweep(BASE, name=[Mine], run_id=[1, 2], store=tmp_path, workers=1)
    assert finished_at(tmp_path, name=Mine) == runs[0].provenance["finished_at"]
    assert runs[1].rounds.equals(safl.run(runs[1].experiment).rounds)


def test_a_rule_that_draws_extends_exactly(tmp_path):
    class Mine(safl.UpdateRule):
        def change(self, model, updates):
            return updates[0].delta * np.random.rand()  # noqa: NPY002

    safl.run(BASE.replace(name=Mine), out=tmp_path)
    longer = BASE.replace(name=Mine, num_server_rounds=5)
    assert safl.run(longer, out=tmp_path).arrays == safl.run(longer).arrays


def test_an_installed_package_of_the_users_counts_by_its_files(tmp_path):
    (folder := tmp_path / "site-packages/mine").mkdir(parents=True)
    (folder / "__init__.py").write_text("class Mine: pass")
    code = "import mine, safl.own_code.digest as d; print(d.digest(mine.Mine))"
    found = []
    for text in "112":
        (folder / "helper.py").write_text(text)
        found.append(subprocess.check_output([sys.executable, "-c", code], cwd=folder.parent))
    assert found[0] == found[1] != found[2]


def test_a_rule_that_needs_the_real_model_can_be_swept(tmp_path):
    class Mine(safl.UpdateRule):
        def change(self, model, updates):
            step = updates[0].delta
            self.arrays_in(step)[1][:] = 0
            return step

    assert len(safl.sweep(BASE, name=[Mine], store=tmp_path)[0].rounds) == 2

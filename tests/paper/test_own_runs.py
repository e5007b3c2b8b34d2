"""The code that the notebook niid_bench writes as a user would, and how its runs are stored."""

import linecache
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch

import safl
from paper.own_runs import KEPT, curves_in, source_digest
from safl.files import resource

CELL = """
SCALE = 2


def scaled(value):
    return SCALE * value


class Rule(safl.UpdateRule):
    asynchronous = True

    def change(self, model, updates):
        return scaled(updates[0].delta)
"""


def rule_in(cell, monkeypatch):
    """As in a notebook, whose cells are in no file."""
    monkeypatch.setitem(linecache.cache, "cell", (0, None, cell.splitlines(True), "cell"))
    exec(compile(cell, "cell", "exec"), variables := {"__name__": "__main__", "safl": safl})
    return variables["Rule"]


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("SCALE * value", "(SCALE*value)  # a comment", False),
        ("SCALE * value", "SCALE / value", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("= True", "= False", True),
        ("[0]", "[-1]", True),
        ("UpdateRule", "FedBuff", True),
    ],
)
def test_an_edit_counts_unless_it_is_one_of_layout(old, new, counts, monkeypatch):
    before = source_digest(rule_in(CELL, monkeypatch))
    assert (source_digest(rule_in(CELL.replace(old, new), monkeypatch)) != before) == counts


def test_curves_stay_stored_until_the_code_is_edited(tmp_path, monkeypatch):
    def curves(cell, may_train):
        experiment = safl.Experiment(
            name=rule_in(cell, monkeypatch),
            dataset_name="boston",
            num_clients=2,
            semiasync_deg=2,
            num_server_rounds=3,
        )
        store = safl.Store(tmp_path, may_train=lambda missing: may_train, workers=1)
        return safl.outcomes(experiment, keep=curves_in("own"), store=store)

    trained = curves(CELL, may_train=True)
    assert [len(trained[name][0]) for name in KEPT] == [3, 3, 3]
    assert curves(CELL, may_train=False)["loss"].equals(trained["loss"])
    assert curves(CELL.replace("[0]", "[-1]"), may_train=False).empty


@pytest.fixture(scope="module")
def niid_bench():
    variables = {"__name__": "__main__"}
    for cell in nbformat.read(resource("notebooks/niid_bench.ipynb"), 4).cells:
        if {"parameters", "plan"} & set(cell.metadata.get("tags", ())):
            exec(cell.source, variables)
    return SimpleNamespace(**variables)


def test_the_augmentation_draws_every_crop_and_its_mirror_and_nothing_else(niid_bench):
    image = np.arange(200, dtype=np.float32).reshape(2, 10, 10)
    padded = np.pad(image, [(0, 0), (4, 4), (4, 4)], "reflect")
    crops = [padded[:, top : top + 10, left : left + 10] for top, left in np.ndindex(9, 9)]
    batch = torch.from_numpy(image).expand(3000, -1, -1, -1)
    drawn = niid_bench.crop_and_flip(batch, np.random.default_rng(0)).numpy()
    expected = {crop[..., ::step].tobytes() for crop in crops for step in (1, -1)}
    assert {each.tobytes() for each in drawn} == expected


def test_without_a_gradient_scaffold_moves_by_its_correction_alone(niid_bench):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    shared, own = {"weight": torch.tensor([[5.0]])}, {"weight": torch.tensor([[2.0]])}
    task = SimpleNamespace(learning_rate=0.1, received=shared, state=own, reply={})
    niid_bench.scaffold(model, [(torch.zeros(1, 1), torch.tensor([0]))] * 2, task)
    found = [each.item() for each in (model.weight, task.reply["weight"], own["weight"])]
    assert found == pytest.approx([-0.6, -2, 0], abs=1e-4)

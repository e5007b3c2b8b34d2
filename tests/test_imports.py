import os
import subprocess
import sys
from importlib import import_module

import pytest

import safl
from safl.privacy import READ_AT_IMPORT


def output_of(code):
    clean = {key: value for key, value in os.environ.items() if not key.startswith(("FLWR", "HF_"))}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=clean, capture_output=True, text=True, check=True).stdout


def test_a_strategy_and_a_schedule_load_neither_torch_nor_ray_nor_plotting():
    code = (
        "import safl, sys; safl.FedSaSync; safl.run(safl.Experiment(train=False));"
        "print({'torch', 'ray', 'matplotlib'} & set(sys.modules))"
    )
    assert output_of(code) == "set()\n"


@pytest.mark.parametrize("imports", ["safl, flwr", "flwr, safl"])
def test_telemetry_is_off_in_either_order_of_imports(imports):
    code = f"import {imports}; print(flwr.supercore.telemetry.FLWR_TELEMETRY_ENABLED)"
    assert output_of(code) == "0\n"


@pytest.mark.parametrize(("module", "name", "off"), READ_AT_IMPORT)
def test_each_telemetry_switch_still_exists(module, name, off):
    assert type(getattr(import_module(module), name)) is type(off)


def test_every_public_name_loads():
    assert all(callable(getattr(safl, name)) for name in safl.__all__)


def test_the_documented_modules_need_no_import_of_their_own():
    code = "import safl; print(safl.staleness.hinge()(5), safl.analysis.heterogeneity.__name__)"
    assert output_of(code) == f"{1 / 11} safl.analysis.heterogeneity\n"
    assert not hasattr(safl, "nothing") and not hasattr(safl.analysis, "nothing")

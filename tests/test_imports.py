import os
import subprocess
import sys
from importlib import import_module
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

import safl
from safl.files import resource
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


WITH_LITTLE_INSTALLED = """
import safl, safl.parts, safl.fleet.speeds
from importlib.util import find_spec
from safl.strategies.catalog import STRATEGIES, built_in
from tests.helpers import trajectory

print([name for name in ("torch", "ray", "joblib", "psutil", "scipy") if find_spec(name)])
print(len(set(map(built_in, STRATEGIES))) == len(STRATEGIES), callable(safl.delay_mod))
for kind in (safl.FedSaSync, safl.FedBuff):
    print(trajectory(kind(semiasync_deg=2, checkpoint_dir=kind.__name__), [1, 1, 9], 2)[0][0])
"""


def install_by_links(name, folder, extras=()):
    """The package and all that it requires, as pip would install them."""
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(package.locate_file(top))
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *extras)):
            install_by_links(needed.name, folder, needed.extras)


def test_strategies_fleets_and_the_virtual_grid_need_only_flower_numpy_and_pandas(tmp_path):
    for name in ("flwr", "numpy", "pandas"):
        install_by_links(name, tmp_path)
    only_these = os.environ | {"PYTHONPATH": str(resource(""))}
    command = [sys.executable, "-S", "-c", WITH_LITTLE_INSTALLED]  # without site-packages
    said = subprocess.check_output(command, cwd=tmp_path, env=only_these, text=True, timeout=120)
    assert said == "[]\nTrue True\n1.0\n1.0\n"


@pytest.mark.parametrize("imports", ["safl, flwr", "flwr.supercore.telemetry, safl"])
def test_telemetry_is_off_in_either_order_of_imports(imports):
    code = (
        f"import {imports}; import flwr.supercore.telemetry as t; print(t.FLWR_TELEMETRY_ENABLED)"
    )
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

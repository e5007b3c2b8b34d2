"""Semi-asynchronous federated learning on Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safl.privacy import turn_off_telemetry

turn_off_telemetry()

if TYPE_CHECKING:
    from safl.analysis.replay import replay as replay
    from safl.errors import SaflError as SaflError
    from safl.experiment import Experiment as Experiment
    from safl.fleet import delay_mod as delay_mod
    from safl.partitioners import DirichletPartitioner as DirichletPartitioner
    from safl.partitioners import IidPartitioner as IidPartitioner
    from safl.runs.record import Run as Run
    from safl.runs.runner import run as run
    from safl.runs.sweep import sweep as sweep
    from safl.runtimes.virtual import VirtualGrid as VirtualGrid
    from safl.strategies.fedproxsasync import FedProxSaSync as FedProxSaSync
    from safl.strategies.fedsasync import FedSaSync as FedSaSync
    from safl.strategies.semiasync import SemiAsync as SemiAsync

# Loaded on first use, so that a ServerApp does not pay for torch, Ray or plotting.
_MODULES = {
    "DirichletPartitioner": "partitioners",
    "Experiment": "experiment",
    "FedProxSaSync": "strategies.fedproxsasync",
    "FedSaSync": "strategies.fedsasync",
    "IidPartitioner": "partitioners",
    "SemiAsync": "strategies.semiasync",
    "Run": "runs.record",
    "SaflError": "errors",
    "VirtualGrid": "runtimes.virtual",
    "delay_mod": "fleet",
    "replay": "analysis.replay",
    "run": "runs.runner",
    "sweep": "runs.sweep",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'safl' has no attribute {name!r}")
    return getattr(import_module(f"safl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

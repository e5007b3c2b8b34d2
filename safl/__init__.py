"""Semi-asynchronous federated learning on Flower."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from safl.lazy import submodule
from safl.privacy import turn_off_telemetry

turn_off_telemetry()

if TYPE_CHECKING:
    from safl.analysis.replay import replay as replay
    from safl.analysis.runs import Runs as Runs
    from safl.errors import SaflError as SaflError
    from safl.experiments.experiment import Experiment as Experiment
    from safl.fleet import Fleet as Fleet
    from safl.fleet.emulation import delay_mod as delay_mod
    from safl.learning.own_data import own_data as own_data
    from safl.learning.watching import faster as faster
    from safl.partitioners import DirichletPartitioner as DirichletPartitioner
    from safl.partitioners import IidPartitioner as IidPartitioner
    from safl.runs.outcomes import outcomes as outcomes
    from safl.runs.runner import run as run
    from safl.runs.sweep import combinations as combinations
    from safl.runs.sweep import estimate as estimate
    from safl.runs.sweep import sweep as sweep
    from safl.runs.tune import trials as trials
    from safl.runs.tune import tune as tune
    from safl.store.record import Run as Run
    from safl.store.store import Store as Store
    from safl.strategies.adaptive import AdaSync as AdaSync
    from safl.strategies.adaptive import BackupWorkers as BackupWorkers
    from safl.strategies.aflsim import AREA as AREA
    from safl.strategies.aflsim import AFLSim as AFLSim
    from safl.strategies.autosasync import AutoSaSync as AutoSaSync
    from safl.strategies.ca2fl import CA2FL as CA2FL
    from safl.strategies.fadas import FADAS as FADAS
    from safl.strategies.fedasync import FedAsync as FedAsync
    from safl.strategies.fedbuff import FedBuff as FedBuff
    from safl.strategies.fedcompass import FedCompass as FedCompass
    from safl.strategies.fedcs import FedCS as FedCS
    from safl.strategies.fedproxsasync import FedProxSaSync as FedProxSaSync
    from safl.strategies.fedsa import FedSA as FedSA
    from safl.strategies.fedsasync import FedSaSync as FedSaSync
    from safl.strategies.levelled import Levelled as Levelled
    from safl.strategies.local import Local as Local
    from safl.strategies.rule import UpdateRule as UpdateRule
    from safl.strategies.safa import SAFA as SAFA
    from safl.strategies.sasafl import SASAFL as SASAFL
    from safl.strategies.semiasync import SemiAsync as SemiAsync
    from safl.strategies.strategy import Strategy as Strategy
    from safl.virtual.grid import VirtualGrid as VirtualGrid

# Loaded on first use, so that a ServerApp does not pay for torch, Ray or plotting.
_MODULES = {
    "AFLSim": "strategies.aflsim",
    "AREA": "strategies.aflsim",
    "AdaSync": "strategies.adaptive",
    "AutoSaSync": "strategies.autosasync",
    "BackupWorkers": "strategies.adaptive",
    "CA2FL": "strategies.ca2fl",
    "DirichletPartitioner": "partitioners",
    "Experiment": "experiments.experiment",
    "FADAS": "strategies.fadas",
    "FedAsync": "strategies.fedasync",
    "FedBuff": "strategies.fedbuff",
    "FedCS": "strategies.fedcs",
    "FedCompass": "strategies.fedcompass",
    "FedProxSaSync": "strategies.fedproxsasync",
    "FedSA": "strategies.fedsa",
    "FedSaSync": "strategies.fedsasync",
    "Fleet": "fleet",
    "IidPartitioner": "partitioners",
    "Levelled": "strategies.levelled",
    "Local": "strategies.local",
    "Run": "store.record",
    "Runs": "analysis.runs",
    "SAFA": "strategies.safa",
    "SASAFL": "strategies.sasafl",
    "SaflError": "errors",
    "SemiAsync": "strategies.semiasync",
    "Store": "store.store",
    "Strategy": "strategies.strategy",
    "UpdateRule": "strategies.rule",
    "VirtualGrid": "virtual.grid",
    "combinations": "runs.sweep",
    "estimate": "runs.sweep",
    "delay_mod": "fleet.emulation",
    "faster": "learning.watching",
    "outcomes": "runs.outcomes",
    "own_data": "learning.own_data",
    "replay": "analysis.replay",
    "run": "runs.runner",
    "sweep": "runs.sweep",
    "trials": "runs.tune",
    "tune": "runs.tune",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        return submodule(__name__, name)
    return getattr(import_module(f"safl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""The strategies that `name` can choose."""

import pkgutil
from functools import cache

from safl.strategies.strategy import Strategy

STRATEGIES = {
    "FedSaSync": "fedsasync:FedSaSync",
    "FedAvg": "fedavg:FedAvg",
    "FedProxSaSync": "fedproxsasync:FedProxSaSync",
    "AutoSaSync": "autosasync:AutoSaSync",
    "AutoMean": "autosasync:AutoMean",
    "Levelled": "levelled:Levelled",
    "AdaSync": "adaptive:AdaSync",
    "BackupWorkers": "adaptive:BackupWorkers",
    "FedAvgM": "fedavgm:SemiAsyncFedAvgM",
    "FedAsync": "fedasync:FedAsync",
    "FedBuff": "fedbuff:FedBuff",
    "CA2FL": "ca2fl:CA2FL",
    "AFL-Sim": "aflsim:AFLSim",
    "AREA": "aflsim:AREA",
    "FedSA": "fedsa:FedSA",
    "SAFA": "safa:SAFA",
    "FADAS": "fadas:FADAS",
    "FedCompass": "fedcompass:FedCompass",
    "SASAFL": "sasafl:SASAFL",
    "FedCS": "fedcs:FedCS",
    "Local": "local:Local",
}


@cache
def built_in(name: str) -> type[Strategy]:
    return pkgutil.resolve_name(f"safl.strategies.{STRATEGIES[name]}")


def is_users(kind: type) -> bool:
    return not kind.__module__.startswith("safl.")

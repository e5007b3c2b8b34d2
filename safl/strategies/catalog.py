"""The strategies that `name` can choose, and what each class declares."""

import inspect
import pkgutil
from functools import cache
from typing import Any

from safl.strategies.fedsasync import FedSaSync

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
    "FedCS": "fedcs:FedCS",
    "Local": "local:Local",
}

# These differ only in when they take the same mean.
AVERAGING = ("FedSaSync", "FedAvg", "FedProxSaSync")


@cache
def built_in(name: str) -> type[FedSaSync]:
    return pkgutil.resolve_name(f"safl.strategies.{STRATEGIES[name]}")


def own_keywords(kind: type[FedSaSync]) -> dict[str, Any]:
    """The keywords that a class and its parents add to FedSaSync's or give another default.

    One with no default has `inspect.Parameter.empty`.
    """
    found: dict[str, Any] = {}
    for parent in kind.__mro__[: kind.__mro__.index(FedSaSync)]:
        if "__init__" in vars(parent):
            found = _keywords(inspect.unwrap(vars(parent)["__init__"])) | found
    return found


def _keywords(function: Any) -> dict[str, Any]:
    """`inspect.signature` would take longer than the rest of an Experiment."""
    code = function.__code__
    names = code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
    last_first = (
        reversed(code.co_varnames[: code.co_argcount]),
        reversed(function.__defaults__ or ()),
    )
    defaults = dict(zip(*last_first, strict=False)) | (function.__kwdefaults__ or {})
    return {name: defaults.get(name, inspect.Parameter.empty) for name in names}

"""The parts that a `safl.Strategy` is made of, and the classes to write your own from."""

from safl.server.parts import Dispatch, Merge, Order, Trigger
from safl.strategies.adaptive import ByLoss, ByThroughput
from safl.strategies.autosasync import ByForecast
from safl.strategies.dispatches import AtOnce, EachRound, TopUp
from safl.strategies.fedcs import WithinTimeout
from safl.strategies.mean import Mean
from safl.strategies.triggers import All, AtLeast, Exactly

__all__ = [
    "All",
    "AtLeast",
    "AtOnce",
    "ByForecast",
    "ByLoss",
    "ByThroughput",
    "Dispatch",
    "EachRound",
    "Exactly",
    "Mean",
    "Merge",
    "Order",
    "TopUp",
    "Trigger",
    "WithinTimeout",
]

"""The name under which release 0.4 documents `plots.over_time`."""

from safl.analysis.plots import over_time

__all__ = ["over_time"]

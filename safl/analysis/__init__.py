"""Metrics and figures. They read only the two tables and the settings."""

from functools import partial

from safl.lazy import submodule

__getattr__ = partial(submodule, __name__)

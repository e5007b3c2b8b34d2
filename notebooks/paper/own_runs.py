"""Stores the curves of a notebook's own code, so that any version of Python accepts them.

safl judges a user's code by its compiled text, which differs between versions. This judges it by
its source, without comments and layout.
"""

import ast
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

from safl import Experiment, Store
from safl.experiments.assembly import Work, play_apart
from safl.learning.data import Data, slug
from safl.runs.outcomes import Keeper, whole_run
from safl.store import outcome_file
from safl.store.fingerprint import Fingerprint, fingerprint
from safl.store.outcome_file import Place

KEPT = ("accuracy", "loss", "train_loss")


def curves_in(folder: str) -> Keeper:
    """Keeps a list of each round's values for each name in `KEPT`, in that folder of the store."""

    def place(experiment: Experiment) -> Place:
        return Place(f"{folder}/{slug(experiment.dataset_name)}.jsonl", experiment.digest())

    return Keeper(_play, place, lambda experiments: list(map(_fingerprint, experiments)))


def hardware_of(experiments: list[Experiment], keeper: Keeper, store: Store) -> str:
    """What trained these stored runs."""
    places = map(keeper.place, experiments)
    outcomes = (outcome_file.read(store.root / file)[key] for file, key in places)
    return " and ".join(sorted({each.provenance["hardware"] for each in outcomes}))


def source_digest(code: Any) -> str:
    """Of a function or class, with the functions, classes and plain constants that it names."""
    return hashlib.sha256("\n".join(_texts(code, set())).encode()).hexdigest()[:16]


def _play(experiment: Experiment, data: Data | None) -> dict[str, list[float]]:
    rounds = whole_run(experiment, data).rounds
    return {name: [float(f"{value:.6g}") for value in rounds[name]] for name in KEPT}


def _fingerprint(experiment: Experiment) -> Fingerprint:
    sources = {code.__name__: source_digest(code) for code in experiment.own_objects}
    return fingerprint(experiment, play_apart(Work(experiment))) | {"code": sources}


def _texts(code: Any, seen: set[Any]) -> Iterator[str]:
    if code in seen:
        return
    seen.add(code)
    if inspect.isclass(code):  # Python finds no source for a class in a notebook, but its methods'
        yield repr([base.__name__ for base in code.__bases__])
        named = {name: value for name, value in vars(code).items() if not name.startswith("__")}
        named |= {name: value for name, value in vars(code).items() if inspect.isfunction(value)}
        named |= {base.__name__: base for base in code.__bases__}
    else:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        yield ast.unparse(tree)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        named = {name: code.__globals__[name] for name in names & code.__globals__.keys()}
        named = {name: value for name, value in named.items() if name not in _locals_of(code)}
    for name, value in sorted(named.items()):
        if isinstance(value, int | float | str | tuple):
            yield f"{name} = {value!r}"
        elif inspect.isfunction(value) or inspect.isclass(value):
            yield from _texts(value, seen) if value.__module__ == code.__module__ else ()


def _locals_of(function: Any) -> set[str]:
    return {*function.__code__.co_varnames, *function.__code__.co_cellvars}

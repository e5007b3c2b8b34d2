"""Refuses, before it starts, a run that cannot fit or end."""

import math

import psutil

from safl.errors import SaflError
from safl.experiments.assembly import build_fleet
from safl.experiments.cost import at_work, expected_tasks, model_bytes
from safl.experiments.experiment import Experiment
from safl.strategies.mean import Mean
from safl.strategies.rule import UpdateRule

MAX_TASKS = 100_000_000
_BYTES_PER_TASK = 1_000  # while its run lasts
_BYTES_PER_ROW = 250  # afterwards, in the tables of a run and of its rehearsal
_GB_PER_REAL_CLIENT = {True: 0.7, False: 0.25}  # with and without training
_CLIENTS_ASKED = 100


def check_size(experiment: Experiment, cluster: str | None) -> None:
    tasks, free = expected_tasks(experiment), _free_gigabytes()
    check_tables(tasks)
    needs = {"its tables": tasks * _BYTES_PER_TASK / 1e9, "models": _model_gigabytes(experiment)}
    if experiment.runtime != "virtual" and not cluster:
        processes = experiment.num_clients * _GB_PER_REAL_CLIENT[experiment.train]
        needs[f"{experiment.num_clients} clients on runtime={experiment.runtime}"] = processes
    if sum(needs.values()) > free:
        largest = max(needs, key=needs.__getitem__)
        raise SaflError(
            f"This run needs about {needs[largest]:.0f} GB for {largest}, and {free:.0f} GB are "
            "free. Use fewer clients or rounds, a smaller model, or runtime=virtual."
        )


def check_timeout(experiment: Experiment) -> None:
    """A timeout that nobody chose must not drop a client that is merely slow."""
    if "timeout" in experiment.model_fields_set or experiment.fleet_seconds:
        return
    latency = build_fleet(experiment, None).latency
    asked = range(min(experiment.num_clients, _CLIENTS_ASKED))
    seconds, client = max((latency(client, 0), client) for client in asked)
    if seconds > experiment.timeout:
        raise SaflError(
            f"Client {client} needs {seconds:,.0f} s for a task, and the default timeout of "
            f"{experiment.timeout:,.0f} s would drop it. Give a longer timeout, or that one."
        )


def check_tables(tasks: float) -> None:
    """Of one run, or of all in a sweep."""
    needed, free = tasks * _BYTES_PER_ROW / 1e9, _free_gigabytes()
    if tasks > MAX_TASKS or needed > free:
        raise SaflError(
            f"That is about {tasks:,.0f} tasks, whose tables need {needed:,.0f} GB. The limit is "
            f"{MAX_TASKS:,} tasks, and {free:.0f} GB are free. Use fewer runs, rounds or clients."
        )


def _free_gigabytes() -> float:
    return psutil.virtual_memory().available / 1e9


def _model_gigabytes(experiment: Experiment) -> float:
    """The papers' CNN among a few hundred clients is not worth loading torch for."""
    is_small = experiment.model is None and experiment.num_clients <= 1000
    if not experiment.train or is_small or experiment.app:
        return 0.0
    kind = experiment.strategy
    degree = kind.tasks_per_round(experiment.degree, at_work(experiment), experiment.num_clients)
    # Each version lives until the last of the tasks that started from it ends.
    versions = at_work(experiment) * (1 + math.log(degree)) / degree
    models = min(versions, experiment.num_server_rounds)
    if issubclass(kind, UpdateRule):
        models += min(degree, at_work(experiment))  # its replies are not folded as they come
    else:
        models += min(degree, Mean.replies_held)
    if kind.remembers_nodes and not (kind.takes("memory") and experiment.memory == "disabled"):
        models += experiment.num_clients
    return models * model_bytes(experiment) / 1e9

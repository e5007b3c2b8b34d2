"""Refuses a setting that would do nothing, as its user expects something of it."""

from collections.abc import Collection, Iterator, Sequence

from safl.errors import SaflError
from safl.experiments.experiment import Experiment
from safl.fleet.unused import unused_by_fleet
from safl.learning.settings import DataSettings, TrainingSettings
from safl.own_code import short_name
from safl.settings import kebab
from safl.strategies.settings import OF_SOME_STRATEGIES, StrategySettings

_OF_ANY_APPS_STRATEGY = (
    *("name", "max_seconds", "polling_interval", "evaluate_every", "evaluation_interval"),
)
_OF_LATE_REPLIES = ("staleness_decay", "max_staleness", "lag_tolerance")


def refuse_unused(experiments: Sequence[Experiment], among: Collection[str] | None = None) -> None:
    """Of the settings that were given, or those `among` them, each must serve some experiment."""
    reasons: dict[str, str] = {}
    used: set[str] = set()
    for experiment in experiments:
        unused, asked = dict(_unused(experiment)), experiment.asked_for()
        used |= asked - unused.keys()
        for name in asked & unused.keys():
            if getattr(experiment, name) != Experiment.model_fields[name].default:
                reasons.setdefault(name, unused[name])
    for name in sorted(reasons.keys() - used):
        if among is None or name in among:
            raise SaflError(f"{kebab(name)} would do nothing, as {reasons[name]}. Leave it out.")


def _unused(experiment: Experiment) -> Iterator[tuple[str, str]]:
    yield from _by_the_strategy(experiment)
    yield from _by_the_data(experiment)
    yield from _by_the_app(experiment) if experiment.app else ()
    yield from unused_by_fleet(experiment, experiment.runtime == "virtual")


def _by_the_strategy(experiment: Experiment) -> Iterator[tuple[str, str]]:
    kind, title = experiment.strategy, short_name(experiment.name or "FedAvg")
    keywords = kind.keywords()
    for name in OF_SOME_STRATEGIES:
        if name not in keywords and name != "proximal_mu":  # clients apply that one
            yield name, f"{title} has no such setting"
    if experiment.is_synchronous:
        yield "fraction_train", "a synchronous round samples semiasync-deg clients"
    if (kind.waits_for_all or experiment.is_synchronous) and experiment.round_deadline is None:
        yield from ((name, f"no reply is late under {title}") for name in _OF_LATE_REPLIES)
    for name in experiment.strategy_options or ():
        yield name, "strategy-options overrules it"
    yield from ((name, f"{title} {reason}") for name, reason in kind.unused.items())


def _by_the_app(experiment: Experiment) -> Iterator[tuple[str, str]]:
    for name in (*DataSettings.own_fields(), *TrainingSettings.own_fields()):
        if not experiment.strategy.takes(name):
            yield name, "the app has its own data and training, which app-config can change"
    for name in StrategySettings.own_fields() if experiment.name is None else ():
        if name not in _OF_ANY_APPS_STRATEGY:
            yield name, "without a name the app keeps its own strategy"


def _by_the_data(experiment: Experiment) -> Iterator[tuple[str, str]]:
    if experiment.data_distribution != "dirichlet":
        yield "dirichlet_alpha", f"data-distribution is {experiment.data_distribution}"
    if experiment.partition:
        for name in ("data_distribution", "dirichlet_alpha", "slow_only_labels"):
            yield name, "the partition deals out the rows"
    if experiment.local_training:
        for name in ("momentum", "weight_decay", "proximal_mu"):
            if name not in experiment.strategy.keywords():
                yield name, "local-training has its own optimiser"
    if experiment.local_steps:
        yield "local_epochs", "local-steps replaces epochs"
        yield "shuffle", "local-steps draws its batches"

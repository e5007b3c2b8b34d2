"""What each of Flower's strategies needs in order to be right on late and varying replies."""

import math

from flwr.serverapp import strategy as flower

from safl.errors import SaflError
from safl.strategies.strategy import Strategy


def checked(strategy: flower.Strategy) -> flower.FedAvg:
    """`strategy`, if semi-asynchrony cannot make it silently wrong."""
    name = type(strategy).__name__
    if any(kind.__name__.startswith("DifferentialPrivacy") for kind in type(strategy).__mro__):
        reason = (
            "its noise is scaled for a fixed number of replies, each clipped against the current "
            "model, and here both vary. The privacy guarantee would not hold"
        )
    elif isinstance(strategy, flower.FedXgbBagging | flower.FedXgbCyclic):
        reason = "a late reply's trees were fitted to the residuals of an older ensemble"
    elif isinstance(strategy, Strategy):
        reason = "it is semi-asynchronous already"
    elif not isinstance(strategy, flower.FedAvg):
        reason = "it is not an instance of FedAvg or of a subclass, so its sampling is unknown"
    else:
        return strategy
    raise SaflError(f"SemiAsync cannot wrap {name}: {reason}. Run it with its own start().")


def fewest_replies(strategy: flower.FedAvg, semiasync_deg: int) -> int:
    """The fewest replies on which the strategy's rule is robust. M must be at least that."""
    if isinstance(strategy, flower.Bulyan):
        fewest, why = 4 * strategy.num_malicious_nodes + 3, "4 × num_malicious_nodes + 3"
    elif isinstance(strategy, flower.MultiKrum):
        malicious = strategy.num_malicious_nodes
        fewest = max(2 * malicious + 3, strategy.num_nodes_to_select + malicious)
        why = "2 × num_malicious_nodes + 3, and enough honest ones to select"
    elif isinstance(strategy, flower.FedTrimmedAvg) and strategy.beta > 0:
        fewest, why = math.ceil(1 / strategy.beta), "1 / beta, or nothing is trimmed"
    elif isinstance(strategy, flower.FedMedian):
        fewest, why = 3, "the median of fewer is their mean"
    else:
        return 1
    if semiasync_deg < fewest:
        raise SaflError(
            f"{type(strategy).__name__} needs {fewest} replies ({why}), and semiasync_deg is "
            f"{semiasync_deg}. Raise it."
        )
    return fewest


def check_decay(strategy: flower.FedAvg, staleness_decay: object) -> None:
    unweighted = flower.FedMedian | flower.FedTrimmedAvg | flower.Bulyan | flower.QFedAvg
    if staleness_decay != "constant" and isinstance(strategy, unweighted):
        raise SaflError(
            f"{type(strategy).__name__} ignores weights, so staleness_decay would do nothing. "
            "Use max_staleness."
        )


def steps_along_deltas(strategy: flower.FedAvg) -> bool:
    adaptive = flower.FedAdam | flower.FedYogi | flower.FedAdagrad
    return isinstance(strategy, adaptive | flower.FedAvgM | flower.QFedAvg)

"""FedSaSync: Hidalgo-Izquierdo, Carrión and Caminero, arXiv:2606.24230."""

from typing import Any

from safl.strategies.dispatches import EachRound
from safl.strategies.mean import Mean
from safl.strategies.strategy import Strategy
from safl.strategies.triggers import AtLeast


class FedSaSync(Strategy):
    """FedAvg that aggregates once `semiasync_deg` replies have come, and uses late ones later.

    With M = N it is FedAvg. It takes the keywords of Flower's FedAvg, and those of `Options`.
    """

    is_plain_mean = True

    def __init__(self, *, semiasync_deg: int, **options: Any) -> None:
        super().__init__(
            EachRound(),  # send the model to the nodes that are free,
            AtLeast(semiasync_deg, last_waits=True),  # wait for M replies, of any round,
            Mean(),  # and take their mean, weighted by examples
            **options,
        )

"""`SemiAsync(FedAvgM(...))` with one list of keywords, so that an experiment can name it."""

from typing import Any

from flwr.serverapp.strategy import FedAvgM

from safl.strategies.semiasync import SHARED_SETTINGS, SemiAsync


class SemiAsyncFedAvgM(SemiAsync):
    def __init__(
        self, *, server_learning_rate: float = 1.0, server_momentum: float = 0.9, **keywords: Any
    ) -> None:
        shared = {name: keywords.pop(name) for name in SHARED_SETTINGS if name in keywords}
        stock = FedAvgM(
            server_learning_rate=server_learning_rate, server_momentum=server_momentum, **shared
        )
        super().__init__(stock, **keywords)

"""FedProxSaSync: FedSaSync's loop over FedProx (Li et al., arXiv:1812.06127).

Clients add (μ/2)‖y − x‖² to their loss, with x the model that they were sent. As with
Flower's FedProx, they read μ from the config's "proximal-mu"; the server only averages.
"""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.strategies.fedsasync import FedSaSync


class FedProxSaSync(FedSaSync):
    """FedSaSync whose clients stay near the global model, by the strength `proximal_mu`.

    Its default is the smaller of the two that the FedSaSync article tries.
    """

    def __init__(self, *, proximal_mu: float = 0.1, **fedsasync_keywords: Any) -> None:
        super().__init__(**fedsasync_keywords)
        if not proximal_mu >= 0:
            raise SaflError(f"proximal_mu must be 0 or more, not {proximal_mu}.")
        self.proximal_mu = proximal_mu

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config = ConfigRecord({**config, "proximal-mu": self.proximal_mu})
        return super().configure_train(server_round, arrays, config, grid)

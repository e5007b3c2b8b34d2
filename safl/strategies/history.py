"""The base for strategies that set a late reply against the model that it started from."""

from collections.abc import Collection
from typing import Any

from flwr.app import ArrayRecord

from safl.server.tables import SemiAsyncResult
from safl.strategies.fedsasync import FedSaSync


class KeepingModels(FedSaSync):
    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._models: dict[int, ArrayRecord] = {}  # by round, while a task may start from it

    def start(self, *arguments: Any, **keywords: Any) -> SemiAsyncResult:
        self._models = {}
        return super().start(*arguments, **keywords)

    def _keep_model(self, server_round: int, arrays: ArrayRecord) -> None:
        if server_round in self._models:
            return
        needed = self._rounds_needed()
        if len(self._models) > 1.1 * len(needed):  # with thousands in use, not in every round
            self._models = {sent: model for sent, model in self._models.items() if sent in needed}
        self._models[server_round] = arrays

    def _rounds_needed(self) -> Collection[int]:
        return self.roster.rounds_in_use

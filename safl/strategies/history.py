"""The base for strategies that set a late reply against the model that it started from."""

from collections.abc import Collection
from typing import Any

from flwr.app import ArrayRecord

from safl.server.tables import SemiAsyncResult
from safl.strategies.buffers import buffers_of
from safl.strategies.fedsasync import FedSaSync


class KeepingModels(FedSaSync):
    """`buffers` names arrays to average and not to step, beside those that safl recognises."""

    def __init__(self, *, buffers: Collection[str] | None = None, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.buffers = {buffers} if isinstance(buffers, str) else set(map(str, buffers or ()))
        self._averaged: set[str] | None = None
        self._models: dict[int, ArrayRecord] = {}  # by round, while a task may start from it

    def start(self, *arguments: Any, **keywords: Any) -> SemiAsyncResult:
        self._models, self._averaged = {}, None
        return super().start(*arguments, **keywords)

    def _buffers_of(self, model: ArrayRecord) -> set[str]:
        """Decided on the first model, so that vectors keep their length."""
        if self._averaged is None:
            self._averaged = self._find_buffers(model)
        return self._averaged

    def _find_buffers(self, model: ArrayRecord) -> set[str]:
        return buffers_of(model, self.buffers or ())

    def _keep_model(self, server_round: int, arrays: ArrayRecord) -> None:
        if server_round in self._models:
            return
        needed = self._rounds_needed()
        if len(self._models) > 1.1 * len(needed):  # with thousands in use, not in every round
            self._models = {sent: model for sent, model in self._models.items() if sent in needed}
        self._models[server_round] = arrays

    def _rounds_needed(self) -> Collection[int]:
        return self.roster.rounds_in_use

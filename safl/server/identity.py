"""What a checkpoint must agree on to be of this run."""

import hashlib
from functools import cached_property
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord

from safl.own_code.digest import digests_by_name, shallow_digest
from safl.server.link import Link
from safl.server.options import Options
from safl.server.strategy_state import StrategyState

_EXPERIMENT, _WEIGHTS = "experiment", "first model"
_ADVICE = {
    _WEIGHTS: "Seed its weights, pass an empty ArrayRecord() to go on anyway, or change folder."
}


class Identity:
    def __init__(
        self,
        strategy: Options,
        state: StrategyState,
        link: Link,
        arrays: ArrayRecord,
        configs: dict[str, ConfigRecord],
    ) -> None:
        self._strategy, self._link = strategy, link
        self.is_vouched_for = strategy.run_name is not None
        self._fixed: dict[str, Any] = {_EXPERIMENT: strategy.run_name}
        if not self.is_vouched_for:
            weights = [strategy.staleness_weight(late) for late in range(1000)]
            self._fixed |= {
                **state.settings,
                "staleness_decay": weights[:8],
                "weight for very late replies": _digest(repr(weights).encode()),
                **(_of_model(arrays) if arrays else {}),
                "virtual clock": link.is_virtual,
                **{name: dict(config) for name, config in configs.items()},
            }
        self._at_start = self._fixed | self._of_code()

    @cached_property
    def lasting(self) -> dict[str, Any]:
        """What the run has changed by its first checkpoint is a cache or a log, and no setting."""
        now = self._fixed | self._of_code()
        return {key: value for key, value in self._at_start.items() if now.get(key) == value}

    def difference_from(self, saved: dict[str, Any]) -> str | None:
        """Only shared keys count, so that one which a later release adds is no obstacle."""
        for key, now in self._at_start.items():
            if saved.get(key, now) != now:
                return f"another {key}. {_ADVICE.get(key, 'Restore it, or change folder.')}"
        self._at_start = saved | self._at_start
        self._fixed = {key: saved[key] for key in ("model", _WEIGHTS) if key in saved} | self._fixed
        return None

    def _of_code(self) -> dict[str, Any]:
        if self.is_vouched_for:
            return {}
        classes = [type(part) for part in self._strategy.stateful_parts()]
        options = {
            name: shallow_digest(value)
            for name, value in self._strategy.given.items()
            if isinstance(value, list | tuple | set | dict) or callable(value)
            if name not in ("staleness_decay", "on_round")
        }
        code = {f"{name} of the strategy": d for name, d in digests_by_name(classes).items()}
        return {"list or function among its arguments": options} | code | self._link.identity()


def _of_model(arrays: ArrayRecord) -> dict[str, Any]:
    shapes = {name: list(array.shape) for name, array in arrays.items()}
    return {"model": shapes, _WEIGHTS: _digest(*(array.data for array in arrays.values()))}


def _digest(*parts: bytes) -> str:
    summary = hashlib.sha256()
    for part in parts:
        summary.update(part)
    return summary.hexdigest()[:16]

"""AutoSaSync's merge rule, with a fixed M. docs/autosasync.md explains it.

The deltas' mean goes through Nesterov momentum. Then each layer's step is levelled: its weak
directions are raised to the strength of its strongest, as the Muon optimiser (Jordan et al., 2024)
does for gradients.
"""

from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from safl.arrays import one_thread
from safl.errors import SaflError
from safl.strategies.rule import Update, UpdateRule
from safl.strategies.vectors import Vector

_TRUST = 0.4  # a step beyond plain averaging's moves a layer by at most this share of its norm
_MOST_EXTRA_WEIGHT = 3  # for a reply that came before others could
_BLOCK_ROWS = 512  # levelling costs the cube of this


class Levelled(UpdateRule):
    """Takes UpdateRule's keywords and:

    - `server_momentum`: the share of its velocity that the server keeps over one task's time.
    - `boldness`: the step grows by this times the cosine between the mean delta and the velocity.
    - `most_boost`: the largest factor on a weak direction; 1 levels nothing.
    - `fading`: the share of that factor which is left after each task's time.
    - `settling`: after so many tasks' times of small rounds, their steps are shorter by √2.
    """

    takes_exactly = False
    tops_up = True
    sees_matrices = True

    def __init__(
        self,
        *,
        server_momentum: float = 0.5,
        boldness: float = 2.0,
        most_boost: float = 60.0,
        fading: float = 0.75,
        settling: float = 3.0,
        **keywords: Any,
    ) -> None:
        super().__init__(**keywords)
        self.server_momentum, self.boldness = server_momentum, boldness
        self.most_boost, self.fading, self.settling = most_boost, fading, settling
        for name, is_fine, wanted in [
            ("server_momentum", 0 <= server_momentum < 1, "from 0 to below 1"),
            ("boldness", 0 <= boldness < np.inf, "0 or more"),
            ("most_boost", 1 <= most_boost < np.inf, "1 or more"),
            ("fading", 0 < fading <= 1, "more than 0 and at most 1"),
            ("settling", settling > 0, "more than 0"),
        ]:
            if not is_fine:
                raise SaflError(f"{name} must be {wanted}, not {getattr(self, name)}.")

    def reset(self) -> None:
        self.velocity: Vector | None = None
        self.merged = 0.0  # examples, in all rounds
        self.time = self.time_in_small_rounds = 0.0  # in usual tasks
        self.spans: list[float] = []  # for recent replies, those merged while the task was out
        self.forget_nodes()

    def forget_nodes(self) -> None:
        self.merged_at_dispatch: dict[int, float] = {}

    def note_dispatch(self, nodes: list[int]) -> None:
        self.merged_at_dispatch |= dict.fromkeys(nodes, self.merged)

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.semiasync_deg

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        if np.iscomplexobj(model):
            raise SaflError(
                f"{type(self).__name__} cannot level complex arrays. Name them in buffers=[...], "
                "or send their real and imaginary parts."
            )
        weights, share = self._weigh(updates)
        mean: Any = sum(w * each.delta for w, each in zip(weights, updates, strict=True))
        with one_thread():
            agreement = 1.0 if self.velocity is None else max(_cosine(mean, self.velocity), 0)
            beta = self.server_momentum
            self.velocity = mean if self.velocity is None else beta**share * self.velocity + mean
            step = (1 - beta) * (mean + beta * share * self.velocity)
            step *= self._settle(share)
            boost = self._fade(share)
            for layer, now in zip(self.arrays_in(step), self.arrays_in(model), strict=True):
                for block, own in zip(_blocks(layer), _blocks(now), strict=True):
                    limit = share * _TRUST * np.linalg.norm(own.astype(np.float64))
                    gain = 1 + self.boldness * agreement
                    if self.most_boost > 1:
                        block[:] = level(block, gain, boost, limit)
                    else:
                        block[:] = lengthen(block, gain, limit)
        return step

    def _fade(self, share: float) -> float:
        """Levelling speeds up the start, but costs accuracy if it goes on."""
        boost = max(1, self.most_boost * self.fading**self.time)
        self.time += share
        return boost

    def _settle(self, share: float) -> float:
        """Small rounds have stale and noisy deltas, and at full length the model would swing."""
        self.time_in_small_rounds += share * (1 - share)
        return share + (1 - share) / (1 + self.time_in_small_rounds / self.settling) ** 0.5

    def _weigh(self, updates: list[Update]) -> tuple[NDArray[np.float64], float]:
        """Each update's weight, and this round as a share of what is merged during a usual task.

        An update gets its share of all that was merged while it was out, so the model moves as far
        in a task's time under any M. A late one counts as a usual one, or slow clients' data would
        be left out twice.
        """
        examples = np.array([each.examples for each in updates], np.float64)
        self.merged += float(examples.sum())
        spans = [self.merged - self.merged_at_dispatch[each.node] for each in updates]
        self.spans = (self.spans + spans)[-max(len(spans), min(len(self.roster.nodes), 256)) :]
        usual = max(median(self.spans), examples.sum())
        weights = examples / np.clip(spans, usual / _MOST_EXTRA_WEIGHT, usual)
        return weights * [each.weight for each in updates], float(examples.sum() / usual)


def lengthen(step: NDArray[Any], gain: float, limit: float) -> NDArray[Any]:
    """`gain` times `step`, as far as its norm stays within `limit`. It is never shortened."""
    if not (norm := np.linalg.norm(step.astype(np.float64))):
        return step
    return step * np.clip(limit / norm, 1, gain)


def level(step: NDArray[Any], gain: float, most_boost: float, limit: float) -> NDArray[Any]:
    """`gain` times a wide matrix, with each singular value raised toward the largest.

    They are held down where the result's norm could pass both `limit` and that of `step`.
    """
    if not (scale := np.abs(step).max()):
        return step
    unit = (step / scale).astype(np.float32)
    squares, directions = np.linalg.eigh(unit @ unit.T)
    strengths = np.sqrt(np.maximum(squares, 1e-12))
    longest = max(np.linalg.norm(strengths), limit / scale)
    height = min(gain * strengths[-1], longest / np.sqrt(len(strengths)))
    factors = np.minimum(height / strengths, gain * most_boost).astype(np.float32)
    return scale * ((directions * factors) @ directions.T @ unit)


def _blocks(array: NDArray[Any]) -> list[NDArray[Any]]:
    """Views of an array as wide matrices. Its first dimension is set against all the others."""
    if not array.size:
        return []
    matrix = array.reshape(len(array) if array.ndim > 1 else 1, -1)
    matrix = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    return np.array_split(matrix, -(-len(matrix) // _BLOCK_ROWS))


def _cosine(one: Vector, other: Vector) -> float:
    return float(one @ other / (np.linalg.norm(one) * np.linalg.norm(other) or 1))

"""FedCompass: Li et al., ICLR 2024, arXiv:2309.14675.

The server learns each client's seconds per step, and sets each task's local steps so that clients
arrive in groups. When a group has come, or at its deadline, x ← x + (α / N) Σ s(τ) Δ over its
replies and any that missed earlier deadlines. A client's first reply is merged at once, and a late
client restarts at once. α is `server_learning_rate`, and clients must obey "local-steps".

This follows the authors' code (APPFL 1.12, in the mode that sends deltas), not the paper's text.

- Steps that fall due in the same poll are one step, and buffers are averaged over the replies that
  came in its round.
- A client that has two replies waiting keeps both. APPFL overwrites the first.
- A client whose task fails leaves its group, and gets new work. APPFL knows no failures.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, ClassVar

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.fleet.emulation import LOCAL_STEPS
from safl.server.ledger import Task
from safl.server.parts import Dispatch, Order, Trigger
from safl.staleness import Decay
from safl.strategies.rule import Update, UpdateRule
from safl.strategies.vectors import Vector

_ROUNDING = 1e-9


class Compass(Dispatch, Trigger):
    """Puts each task in a group, and ends a round when some replies are ready to be merged."""

    asynchronous = True

    def __init__(self, min_steps: int, max_steps: int, slack: float, smoothing: float) -> None:
        self.min_steps, self.max_steps = min_steps, max_steps
        self.slack, self.smoothing = slack, smoothing

    def reset(self) -> None:
        self.step_seconds: dict[int, float] = {}
        self.steps: dict[int, int] = {}  # of each node's latest task
        self.groups: dict[tuple[float, float], set[int]] = {}  # by due time and deadline
        self.waiting: set[int] = set()  # they have replied, and the rest of their group has not
        self.ready: set[int] = set()  # their replies are merged in this round,
        self.takes_late = False  # and if a group is among them, so are the late ones

    def forget_nodes(self) -> None:
        self.reset()

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        idle = self.waiting | self.roster.resting
        return [node for node in self.roster.free if node not in idle]

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        for members in self.groups.values():  # a node that is still in one has failed
            members.difference_update(nodes)
        self.steps |= dict.fromkeys(nodes, self.max_steps)
        for node in sorted(filter(self.step_seconds.get, nodes), key=self.step_seconds.__getitem__):
            self.steps[node] = self._join_group(node) or self._start_group(node)
        self._set_alarm()
        return [Order([node], {LOCAL_STEPS: self.steps[node]}) for node in nodes]

    def observe(self, task: Task) -> None:
        node, seconds = task.node, (task.arrived_at or 0) - task.sent_at
        if node not in self.step_seconds:
            self.ready.add(node)
        elif any(node in members for members in self.groups.values()):
            self.waiting.add(node)
        latest = max(seconds / self.steps[node], _ROUNDING)
        before = self.step_seconds.get(node, latest)
        self.step_seconds[node] = before + self.smoothing * (latest - before)

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        now, busy = self.roster.now + _ROUNDING, self.roster.busy.keys()
        for (due, deadline), members in list(self.groups.items()):
            if now >= deadline or busy.isdisjoint(members):
                arrived = self.groups.pop((due, deadline)) & self.waiting
                self.waiting -= arrived
                self.ready |= arrived
                self.takes_late |= bool(arrived)
        self._set_alarm()
        return bool(self.ready)

    def pick(self, nodes: list[int]) -> Collection[int]:
        return set(nodes) - self.waiting if self.takes_late else set(self.ready)

    def _join_group(self, node: int) -> int | None:
        """The group that leaves it the most steps, and of equals the newest."""
        steps = {times: self._steps_until(times[0], node) for times in reversed(self.groups)}
        fitting = [times for times in steps if self.min_steps <= steps[times] <= self.max_steps]
        if not fitting:
            return None
        best = max(fitting, key=steps.__getitem__)
        self.groups[best].add(node)
        return steps[best]

    def _start_group(self, node: int) -> int:
        """It is timed so that the fastest client of another group can join it next."""
        ends = (
            deadline + self.max_steps * min(self.step_seconds[each] for each in members)
            for (_, deadline), members in self.groups.items()
            if members and deadline > self.roster.now
        )
        options = (self._steps_until(end, node) for end in ends)
        longest = max((each for each in options if each <= self.max_steps), default=self.max_steps)
        steps = max(longest, self.min_steps)
        now, seconds = self.roster.now, steps * self.step_seconds[node]
        self.groups.setdefault((now + seconds, now + self.slack * seconds), set()).add(node)
        return steps

    def _steps_until(self, time: float, node: int) -> int:
        return math.floor((time - self.roster.now) / self.step_seconds[node] + _ROUNDING)

    def _set_alarm(self) -> None:
        self.ask_again_at = min((deadline for _, deadline in self.groups), default=math.inf)


class FedCompass(UpdateRule):
    unused: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("dispatch", "trigger", "semiasync_deg"), "forms its own groups"),
        **dict.fromkeys(("fraction_train", "min_train_nodes"), "gives every client work"),
        "round_deadline": "gives each group its own deadline, by its option latest_time_factor",
    }
    min_updates = 0  # at a group's deadline, all of its replies may be from earlier rounds
    compass: Compass

    def __init__(
        self,
        *,
        server_learning_rate: float = 0.9,
        staleness_decay: Decay = "polynomial",
        min_local_steps: int = 20,
        max_local_steps: int = 100,
        latest_time_factor: float = 1.5,
        speed_momentum: float = 0.9,
        **keywords: Any,
    ) -> None:
        fewest, most = min_local_steps, max_local_steps
        if not (isinstance(fewest, Integral) and isinstance(most, Integral) and 0 < fewest <= most):
            raise SaflError(
                "min_local_steps and max_local_steps must be whole numbers from 1, and the first "
                f"no larger than the second, not {fewest!r} and {most!r}."
            )
        if not (isinstance(latest_time_factor, Real) and latest_time_factor >= 1):
            raise SaflError(f"latest_time_factor must be 1 or more, not {latest_time_factor!r}.")
        if not (isinstance(speed_momentum, Real) and 0 < speed_momentum <= 1):
            raise SaflError(
                f"speed_momentum must exceed 0, and be at most 1, not {speed_momentum!r}."
            )
        self.compass = Compass(int(fewest), int(most), latest_time_factor, speed_momentum)
        keywords |= {"dispatch": self.compass, "trigger": self.compass}
        super().__init__(
            server_learning_rate=server_learning_rate, staleness_decay=staleness_decay, **keywords
        )

    def reset(self) -> None:
        # Deltas that are not yet merged, each with the round of the model that it started from.
        self.on_time: dict[int, tuple[int, Vector]] = {}
        self.late: list[tuple[int, Vector]] = []

    def forget_nodes(self) -> None:
        self.reset()

    def change(self, model: Vector, updates: list[Update]) -> Vector:
        compass, server_round = self.compass, max(self.roster.models)
        punctual = compass.waiting | compass.ready
        for update in reversed(updates):  # only a node's last reply can be on time
            held = server_round - update.staleness, update.delta
            if update.node in punctual and update.node not in self.on_time:
                self.on_time[update.node] = held
            else:
                self.late.append(held)
        merged = [self.on_time.pop(node) for node in sorted(compass.ready)]
        if compass.takes_late:
            merged, self.late = merged + self.late, []
        compass.ready, compass.takes_late = set(), False
        steps = (self.staleness_weight(server_round - sent) * delta for sent, delta in merged)
        num_nodes = max(len(self.roster.nodes), len(compass.step_seconds))
        return np.asarray(sum(steps, np.zeros_like(model)) / num_nodes)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if (replies := list(replies)) or not self.compass.ready:
            return super().aggregate_train(server_round, replies)
        current, layout = self.roster.models[server_round], self._layout_in(server_round)
        model = layout.flatten(current)
        step = self.change(model, [])
        return layout.unflatten(model, current, step, self.server_learning_rate), None

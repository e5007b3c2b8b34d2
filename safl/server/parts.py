"""The three parts of a strategy, which are all that the loop knows of it.

A dispatch says who gets work, a trigger when a round ends, and a merge what the next model is.
A checkpoint keeps a part's attributes of plain data and arrays.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from safl.server.ledger import Task
from safl.server.options import Options
from safl.server.replies import Fault, extras_of, find_array_fault, find_fault, records_of
from safl.server.roster import View


class Part:
    """One object may play several parts. Its strategy gives it `options` and `roster`."""

    options: Options
    roster: View

    def reset(self) -> None:
        """A run begins: set up what the part remembers."""

    def forget_nodes(self) -> None:
        """A real server has resumed, and its nodes may have new ids: drop what is kept by id."""

    def note_dispatch(self, nodes: list[int]) -> None:
        """These nodes are about to be sent work."""

    def observe(self, task: Task) -> None:
        """A usable reply has come. This is the server's record of it, with its times."""

    def note_loss(self, server_round: int, loss: float) -> None:
        """That round's model has this loss. On a wall clock only `evaluate_fn` is soon enough."""


class Order(NamedTuple):
    """Work for some nodes. By default they start from the current model."""

    nodes: Sequence[int]
    config: Mapping[str, float] = {}
    model: ArrayRecord | None = None
    model_round: int | None = None  # from which staleness counts


class Dispatch(Part):
    asynchronous = False  # a free node is sent work at once, and not when the next round begins
    restarts_before_step = False  # even the node whose reply ends the round

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        raise NotImplementedError

    def orders(self, server_round: int, nodes: list[int]) -> list[Order]:
        return [Order(nodes)]

    def nodes_to_restart(self, server_round: int) -> Collection[int]:
        """Busy nodes whose tasks are abandoned as this round begins, so that they are free."""
        return ()

    def rounds_to_keep(self) -> Collection[int]:
        """Earlier rounds whose models it may send again."""
        return ()


class Trigger(Part):
    semiasync_deg = 1  # the fewest replies that end a round
    takes_exactly = False  # replies beyond those wait for the next round
    ask_again_at = math.inf  # `has_enough` is asked at this time even if no reply has come

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        """Whether usable replies from these nodes end the round. It ends anyway if none is out."""
        raise NotImplementedError

    def pick(self, nodes: list[int]) -> Collection[int]:
        """Of the nodes that replied, in that order, those whose updates count in this round."""
        return set(nodes)

    def note_round(self, replies: list[Message]) -> None:
        """These replies are about to be merged."""


class Merge(Part):
    needs_bases = False  # `roster.models` then has the model that each reply started from
    min_updates = 1  # with fewer usable replies, a round leaves the model as it is

    def next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord | None:
        raise NotImplementedError

    def find_fault(self, reply: Message, model: ArrayRecord) -> Fault | None:
        """Why a training reply must not be used, if there is a reason."""
        fault = find_fault(reply, self.options.weighted_by_key)
        if not fault and (extras := extras_of(reply)):
            fault = find_array_fault([extras], ArrayRecord())
        return fault or find_array_fault(list(records_of(reply, ArrayRecord).values()), model)

    def most_held(self, model: ArrayRecord) -> int | None:
        """Whenever a round holds more replies, so many are given to `fold`."""
        return None

    def fold(self, replies: list[Message], server_round: int) -> None:
        raise NotImplementedError


class Parts(NamedTuple):
    dispatch: Dispatch
    trigger: Trigger
    merge: Merge

    def distinct(self) -> list[Part]:
        return list({id(part): part for part in self}.values())

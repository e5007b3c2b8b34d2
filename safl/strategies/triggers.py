"""When a round ends, by the count of its replies."""

from collections.abc import Mapping
from numbers import Integral

from safl.errors import SaflError
from safl.server.parts import Trigger

WAITS_FOR_ALL: Mapping[str, str] = {"semiasync_deg": "waits for every task that it sent"}


class AtLeast(Trigger):
    """M replies, and any more that came with them. With `last_waits`, the last round takes all."""

    def __init__(self, semiasync_deg: int, last_waits: bool = False) -> None:
        self.semiasync_deg, self.last_waits = checked_degree(semiasync_deg), last_waits

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return len(nodes) >= self.semiasync_deg and not (is_last and self.last_waits)


class Exactly(AtLeast):
    """M replies. Any more wait for the next round."""

    takes_exactly = True

    def __init__(self, semiasync_deg: int) -> None:
        super().__init__(semiasync_deg)


class All(Trigger):
    """Every task that was sent, however many those are."""

    def has_enough(self, nodes: list[int], is_last: bool) -> bool:
        return False


def checked_degree(semiasync_deg: int | None) -> int:
    if not isinstance(semiasync_deg, Integral) or semiasync_deg < 1:
        raise SaflError(
            "semiasync_deg must be a whole number from 1 to the number of nodes, "
            f"not {semiasync_deg!r}."
        )
    return int(semiasync_deg)

"""A user's fleet in the settings. A run stores it as `label@digest`, which imports nothing."""

import hashlib
import re
from typing import Any

from safl import own_code
from safl.errors import SaflError
from safl.fleet import Fleet, Latency
from safl.own_code.digest import digest, shallow_digest


def is_stored(fleet: Any) -> bool:
    return isinstance(fleet, str) and bool(re.fullmatch(r"[\w.:]+@[0-9a-f]{8}", fleet))


def as_fleet(given: Any) -> Fleet:
    if isinstance(given, type) or not (isinstance(given, Fleet) or callable(given)):
        raise SaflError(
            f"fleet cannot be {given!r}. Give `phones`, a safl.Fleet, a function of (client, task) "
            "or `module:name`. A CSV file goes in fleet-file."
        )
    return Fleet.of(given)


def stored_form(given: Any, resolved: Any) -> str:
    summary = hashlib.sha256()
    for name, value in as_fleet(resolved).given.items():
        # What cannot be read has a new digest each time, and one fleet must keep one label.
        text = digest(value)
        summary.update((name + (text if text == digest(value) else shallow_digest(value))).encode())
    return f"{_label(given)}@{summary.hexdigest()[:8]}"


def _label(given: Any) -> str:
    """Its reference where a node could import that, and otherwise a short name."""
    if isinstance(given, str):
        return given
    reference = own_code.reference_to(given)
    is_named = hasattr(given, "__qualname__") and not re.search("^__main__:|<", reference)
    if is_named and own_code.is_at_hand(reference) and own_code.resolve(reference) is given:
        return reference
    return re.sub(r"\W", "", own_code.short_name(given))


def explaining(latency: Latency) -> Latency:
    """The user's function, whose mistakes then name the client and the task."""

    def checked(client: int, task: int) -> float:
        try:
            seconds = float(latency(client, task))
        except Exception as error:
            raise SaflError(
                f"The fleet's latency({client}, {task}) must give seconds, and failed with "
                f"{type(error).__name__}: {error}"
            ) from error
        if not seconds >= 0:
            raise SaflError(
                f"latency({client}, {task}) is {seconds}; it must be 0 or more seconds."
            )
        return seconds

    return checked

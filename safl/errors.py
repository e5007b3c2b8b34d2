"""The one error that users are meant to read."""

from collections.abc import Iterable
from difflib import get_close_matches


class SaflError(ValueError):
    """Bad input, described with its cause and the way out."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback."""
        return [str(self)]


def unknown(kind: str, name: str, known: Iterable[str]) -> SaflError:
    """An error for a misspelt name, which offers the nearest known one."""
    names = sorted(known)
    nearest = get_close_matches(name, names, n=1, cutoff=0.5)
    advice = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return SaflError(f"Unknown {kind} {name!r}. {advice}")

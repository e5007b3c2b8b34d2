"""A user's strategy or model in the settings: the object itself, or `module:name`.

Settings store only the reference, and to open a stored run imports nothing.
"""

import pkgutil
import re
import sys
from typing import Any

from safl.errors import SaflError


def is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r"[\w.]+:[\w.<>]+", value))


def reference_to(code: Any) -> str:
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"


def short_name(code: Any) -> str:
    return re.split("[:.]", code if isinstance(code, str) else reference_to(code))[-1]


def resolve(code: Any) -> Any:
    if not isinstance(code, str):
        return code
    try:
        return pkgutil.resolve_name(code)
    except (ImportError, AttributeError, ValueError) as error:
        raise SaflError(
            f"Could not import {code} ({error}). Define it at the top level of a module that "
            "is installed or on PYTHONPATH."
        ) from None


def is_at_hand(code: Any) -> bool:
    """Whether it is there without an import."""
    if not isinstance(code, str):
        return True
    module, _, name = code.partition(":")
    return module in sys.modules and hasattr(sys.modules[module], name.partition(".")[0])


def require_importable(code: Any, why: str) -> None:
    reference = code if isinstance(code, str) else reference_to(code)
    if (
        reference.startswith("__main__:")
        or "<" in reference
        or resolve(reference) is not resolve(code)
    ):
        raise SaflError(
            f"{why} imports {short_name(code)} by name, so it must be a class or function at the "
            "top level of a module, and not in the script or notebook that is running."
        )

"""Keeps the committed outcomes small."""

from collections.abc import Mapping
from typing import Any


def to_six_digits(kept: Mapping[str, Any]) -> dict[str, Any]:
    def short(value: Any) -> Any:
        return list(map(short, value)) if isinstance(value, list) else float(f"{value:.6g}")

    return {name: short(value) for name, value in kept.items()}

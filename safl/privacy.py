"""Keeps Flower, Hugging Face and Ray from contacting their makers."""

import os
import sys
from pathlib import Path

_TELEMETRY_OFF = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}

_RAY_GUARD = "ray_bootstrap_config.yaml"

# These modules copy the variable at import, which may have come before ours.
READ_AT_IMPORT = [
    ("flwr.supercore.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("flwr_datasets.common.telemetry", "FLWR_TELEMETRY_ENABLED", "0"),
    ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS", False),
    ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY", True),
]


def turn_off_telemetry() -> None:
    """Turn off every report that the user has not set a variable for."""
    for module, name, off in READ_AT_IMPORT:
        if module in sys.modules and name not in os.environ:
            setattr(sys.modules[module], name, off)
    for name, value in _TELEMETRY_OFF.items():
        os.environ.setdefault(name, value)


def guarded_environment(home: Path, loopback: bool = True) -> dict[str, str]:
    """The environment for any process that starts Ray or Flower, with `home` as its own HOME.

    Even with usage statistics off, Ray queries cloud metadata addresses on start unless
    ~/ray_bootstrap_config.yaml exists, and `ray start` posts a report that they are off.
    """
    (home / _RAY_GUARD).write_text("{}\n")
    return {
        **{name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
        **_TELEMETRY_OFF,
        "HOME": str(home),
        "FLWR_HOME": str(home / "flwr"),
        "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
        "HF_HUB_OFFLINE": "1",
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",  # it applies to Linux too
    }


def require_guard() -> None:
    guard = Path.home() / _RAY_GUARD
    if not guard.exists() or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        raise RuntimeError("Ray would probe cloud metadata addresses. Run this through `guarded`.")

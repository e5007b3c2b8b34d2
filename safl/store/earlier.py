"""Opens what safl 0.4 and earlier stored, whose records say less about what made them."""

import hashlib
import json
from typing import Any

from safl.experiments.experiment import PLAIN_DEFAULTS, Experiment
from safl.server.tables import Tables

# The key of an outcome in format 1 is all that it has of its settings, and leaves out defaults.
_DEFAULTS_OF_0_4 = "70eb9e655a42"


def provenance_from_format_3(about: dict[str, Any]) -> dict[str, Any]:
    """It had only two of a strategy's parameters, in its fingerprint."""
    if boost := (about.get("fingerprint") or {}).pop("boost", None):
        about["parameters"] = dict(zip(("most_boost", "fading"), boost, strict=True))
    return about


def is_whole(run: Tables, experiment: Experiment) -> bool:
    """With no checksums, a finished run's tables must agree with each other."""
    used = (run.updates["outcome"] == "aggregated").sum()
    has_rounds = run.stop_reason != "completed" or len(run.rounds) == experiment.num_server_rounds
    return bool(has_rounds and used == run.rounds["updates"].sum())


def has_the_defaults_of_0_4() -> bool:
    plain = {key: value for key, value in PLAIN_DEFAULTS.items() if _is_data(value)}
    text = json.dumps(plain, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12] == _DEFAULTS_OF_0_4


def _is_data(value: Any) -> bool:
    return isinstance(value, bool | int | float | str)


def changed_since_0_4(experiment: Experiment) -> str | None:
    """Why these settings now give another run, where the old fingerprint may not show it."""
    if (experiment.strategy_options or {}).get("most_boost") == 1:
        return "most_boost=1 now turns levelling off"
    steps, sleeps = experiment.local_steps, experiment.number_slow or experiment.drifting_slow
    if experiment.fleet_seconds or experiment.batches_per_second is not None:
        was_right = True
    elif experiment.client_rate_std is not None:
        was_right = steps == 100 if steps else experiment.local_epochs == 1
    else:
        was_right = not steps
    return None if was_right and not (steps and sleeps) else "a task's time now follows its work"

"""The fleet's settings that would do nothing beside the others, each with the reason."""

from collections.abc import Iterator

from safl.fleet.settings import FleetSettings
from safl.settings import kebab

_OF_TWO_SPEEDS = ("fast_compute_seconds", "slow_compute_seconds", "compute_spread")
# Whoever gives one of the latter, even as 0 for a control run, knows what the former is for.
_SERVING = {
    "slow_compute_seconds": ["number_slow", "fraction_slow"],
    "slow_sleep_seconds": ["number_slow", "fraction_slow", "drifting_slow"],
    "model_megabytes": ["link_mbps"],
    "silent_crashes": ["crash_prob"],
    "offline_seconds": ["offline_prob"],
    "drift_seconds": ["drift_std", "drifting_slow"],
}


def unused_by_fleet(settings: FleetSettings, is_virtual: bool) -> Iterator[tuple[str, str]]:
    if settings.number_slow == settings.num_clients:
        yield "fast_compute_seconds", "every client is slow"
    for source in ("fleet_seconds", "batches_per_second", "client_rate_std"):
        if getattr(settings, source) is not None:
            yield from ((name, f"{kebab(source)} gives the speeds") for name in _OF_TWO_SPEEDS)
    for name, needed in _SERVING.items():
        if settings.model_fields_set.isdisjoint(needed):
            yield name, f"there is no {' or '.join(map(kebab, needed))}"
    if not (is_virtual or settings.fleet_seconds):
        yield "node_poll_seconds", "real nodes look for work at their own pace"

"""The fleet's settings that would do nothing beside the others, each with the reason."""

from collections.abc import Iterator

from safl.errors import SaflError
from safl.fleet.phones import PHONES
from safl.fleet.settings import FleetSettings
from safl.fleet.table import LINKS
from safl.settings import kebab

_OF_TWO_SPEEDS = ("fast_compute_seconds", "slow_compute_seconds", "compute_spread")
# Whoever gives one of the latter, even as 0 for a control run, knows what the former is for.
_SERVING = {
    "slow_compute_seconds": ["number_slow", "fraction_slow"],
    "slow_sleep_seconds": ["number_slow", "fraction_slow", "drifting_slow"],
    "silent_crashes": ["crash_prob"],
    "offline_seconds": ["offline_prob"],
    "drift_seconds": ["drift_std", "drifting_slow"],
}


def unused_by_fleet(settings: FleetSettings, is_virtual: bool) -> Iterator[tuple[str, str]]:
    own = settings.users_fleet()
    if settings.number_slow == settings.num_clients:
        yield "fast_compute_seconds", "every client is slow"
    for source in ("fleet", "fleet_seconds", "batches_per_second", "client_rate_std"):
        if getattr(settings, source) is not None:
            yield from ((name, f"{kebab(source)} gives the speeds") for name in _OF_TWO_SPEEDS)
    given = settings.model_fields_set | (own.given.keys() if own else set())
    for name, needed in _SERVING.items():
        if given.isdisjoint(needed):
            yield name, f"there is no {' or '.join(map(kebab, needed))}"
    has_links = settings.fleet == PHONES or any(getattr(settings, name) for name in LINKS)
    if not has_links and given.isdisjoint(LINKS):
        yield "model_megabytes", "there is no link-mbps, down-mbps or up-mbps"
    if settings.down_mbps and settings.up_mbps:
        yield "link_mbps", "down-mbps and up-mbps give both ways"
    if not is_virtual and (settings.fleet_spells or (own and own.availability)):
        raise SaflError(
            "Spells of availability need runtime=virtual, as emulated nodes never disconnect."
        )
    if not (is_virtual or settings.fleet_seconds):
        yield "node_poll_seconds", "real nodes look for work at their own pace"

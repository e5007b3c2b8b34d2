"""The papers' claims, each with a rule that computes its verdict."""

from safl.studies.claims import learning, schedule, scheduler

CLAIMS = sorted(
    [*learning.CLAIMS, *schedule.CLAIMS, *scheduler.CLAIMS], key=lambda claim: claim.position
)

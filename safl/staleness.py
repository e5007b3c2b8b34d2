"""Rules that weigh a reply by its staleness: the rounds between dispatch and aggregation.

A rule is any function from staleness to a weight of 0 or more. The two decays and their
defaults are FedAsync's (Xie, Koyejo and Gupta, arXiv:1903.03934).
"""

from collections.abc import Callable, Sequence

from safl.errors import unknown

Rule = Callable[[int], float]
Decay = str | Sequence[float] | Rule


def polynomial(exponent: float = 0.5) -> Rule:
    return lambda staleness: (1 + staleness) ** -exponent


def hinge(slope: float = 10.0, knee: int = 4) -> Rule:
    """Full weight up to `knee` rounds, then a steep fall."""
    return lambda staleness: 1 / (1 + slope * max(0, staleness - knee))


RULES: dict[str, Rule] = {
    "constant": lambda staleness: 1.0,
    "polynomial": polynomial(),
    "hinge": hinge(),
}


def as_rule(decay: Decay) -> Rule:
    """A rule from its name, from weights for staleness 0, 1, ... (the last repeats), or itself."""
    if callable(decay):
        return decay
    if not isinstance(decay, str):
        return lambda staleness: decay[min(staleness, len(decay) - 1)]
    if decay not in RULES:
        raise unknown("staleness decay", decay, RULES)
    return RULES[decay]

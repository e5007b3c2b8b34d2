"""Repeatable sampling of nodes."""

import math
from collections.abc import Collection

from safl.seeds import keyed_rng


def sample_size(num_nodes: int, fraction: float, minimum: int) -> int:
    """Rounds down, but not for float error: 0.29 of 100 is 29."""
    return min(num_nodes, max(minimum, math.floor(fraction * num_nodes + 1e-9))) if fraction else 0


def sample(
    nodes: Collection[int], size: int, seed: int, purpose: str, server_round: int
) -> list[int]:
    """`size` of the nodes, or all if there are fewer. Each round has a draw of its own."""
    ordered = sorted(nodes)
    if size >= len(ordered):
        return ordered
    chosen = keyed_rng(seed, purpose, server_round).choice(len(ordered), size, replace=False)
    return [ordered[index] for index in sorted(chosen)]

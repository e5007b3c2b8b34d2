"""Who gets work. `fraction_train` says how many."""

from flwr.serverapp import Grid

from safl.server.parts import Dispatch
from safl.strategies.sampling import sample, sample_size


class EachRound(Dispatch):
    """A round begins by sending work to a sample of the free nodes."""

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        return sample_of_free(self, server_round)


class TopUp(Dispatch):
    """A round begins by replacing the nodes that have finished, so a fixed number is at work."""

    def nodes_to_train(self, server_round: int, grid: Grid) -> list[int]:
        return replacements(self)


class AtOnce(TopUp):
    """A node that has finished is replaced without waiting for the round to end."""

    asynchronous = True


def sample_of_free(part: Dispatch, server_round: int) -> list[int]:
    return sample(part.roster.free, _share(part), part.options.seed, "train", server_round)


def replacements(part: Dispatch) -> list[int]:
    roster = part.roster
    free = [n for n in roster.free if n not in roster.resting] if roster.resting else roster.free
    lacking = _share(part) - len(roster.busy)
    return sample(free, lacking, part.options.seed, "replace", roster.tasks_sent)


def _share(part: Dispatch) -> int:
    options = part.options
    return sample_size(len(part.roster.nodes), options.fraction_train, options.min_train_nodes)

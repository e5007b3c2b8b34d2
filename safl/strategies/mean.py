"""The merge that replaces the model with the mean of the replies."""

from flwr.app import ArrayRecord, Message

from safl.server.parts import Merge
from safl.server.replies import only, records_of
from safl.strategies.averaging import RunningSum, weighted_mean
from safl.strategies.strategy import Strategy


class Mean(Merge):
    """Each reply weighs its examples, times `staleness_decay`."""

    # Beyond both of these, a round folds the replies that it holds into its mean.
    replies_held, bytes_held = 16, 32_000_000
    _folded: RunningSum | None = None

    def reset(self) -> None:
        self._folded = None

    def next_model(self, server_round: int, replies: list[Message]) -> ArrayRecord:
        folded, self._folded = self._folded, None
        whole = [reply for reply in replies if not folded or only(reply, ArrayRecord)]
        models = [only(reply, ArrayRecord) for reply in whole]
        weights = [self.options.weight_of(reply, server_round) for reply in whole]
        return weighted_mean(models, weights, total=folded)

    def most_held(self, model: ArrayRecord) -> int | None:
        """A subclass that merges otherwise must see every reply whole."""
        is_ours = type(self).next_model is Mean.next_model
        if not (
            model and is_ours and type(self.options).aggregate_train is Strategy.aggregate_train
        ):
            return None
        return max(self.replies_held, self.bytes_held // model.count_bytes())

    def fold(self, replies: list[Message], server_round: int) -> None:
        """Add their models to this round's mean now, and free their memory."""
        self._folded = self._folded or RunningSum()
        weights = [self.options.weight_of(reply, server_round) for reply in replies]
        self._folded.add([only(reply, ArrayRecord) for reply in replies], weights)
        for reply in replies:
            (name,) = records_of(reply, ArrayRecord)
            reply.content[name] = ArrayRecord()

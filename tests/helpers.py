"""A federation small enough to check by hand: the model is one number."""

import time

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import safl


def model(*values, dtype=np.float32):
    return ArrayRecord([np.array(values, dtype=dtype)])


def value(arrays):
    return arrays["0"].numpy().item()


def reply_with(message, arrays=None, examples=1, **metrics):
    content = RecordDict({"metrics": MetricRecord({"num-examples": examples, **metrics})})
    if arrays is not None:
        content["arrays"] = arrays
    return Message(content, reply_to=message)


def toy_app(step=lambda client, weight: weight + 1, examples=lambda client: 1):
    """Client c answers weight w with step(c, w), and reports the weight itself as its loss."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        client = context.node_config["partition-id"]
        trained = step(client, value(message.content["arrays"]))
        return reply_with(message, model(trained), examples(client))

    @app.evaluate()
    def evaluate(message, context):
        client = context.node_config["partition-id"]
        return reply_with(message, eval_loss=value(message.content["arrays"]), eval_acc=client)

    return app


def grid_of(seconds, app=None, **options):
    """Client c always takes seconds[c]."""
    return safl.VirtualGrid(
        app or toy_app(), len(seconds), lambda client, task: seconds[client], **options
    )


def trajectory(strategy, seconds, rounds, step=lambda client, weight: weight + 1, start=0, **app):
    """The model after each round, and the result."""
    models = []

    def note(server_round, arrays):
        models.append(value(arrays))

    grid = grid_of(seconds, toy_app(step, **app))
    result = strategy.start(grid, model(start), rounds, evaluate_fn=note)
    return models[1:], result


class WallGrid:
    """A VirtualGrid behind another type, whose clock follows the wall's."""

    def __init__(self, seconds):
        self.inner, self.started = grid_of(seconds), time.monotonic()
        self.open, self.most_for_one_node = {}, 0

    def get_node_ids(self):
        return self.inner.get_node_ids()

    def push_messages(self, messages):
        self.inner.sleep(time.monotonic() - self.started - self.inner.now)
        ids = self.inner.push_messages(messages)
        self.open |= {m.metadata.message_id: m.metadata.dst_node_id for m in messages}
        nodes = list(self.open.values())
        self.most_for_one_node = max(self.most_for_one_node, *map(nodes.count, nodes))
        return ids

    def pull_messages(self, ids):
        self.inner.sleep(time.monotonic() - self.started - self.inner.now)
        replies = self.inner.pull_messages(ids)
        for reply in replies:
            del self.open[reply.metadata.reply_to_message_id]
        return replies


def play(seconds, degree, rounds, app=None, timeout=3600, **strategy):
    strategy = safl.FedSaSync(semiasync_deg=degree, **{"polling_interval": 0} | strategy)
    return strategy.start(grid_of(seconds, app), model(0), rounds, timeout)


def stored_runs(experiments, folder):
    return safl.sweep(experiments, store=safl.Store(folder, may_train=lambda missing: False))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def still_running(processes):
    from safl.processes import is_alive  # it needs psutil, which one test hides

    return list(filter(is_alive, processes))

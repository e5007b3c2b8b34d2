"""A federation small enough to check by hand: the model is one number."""

import time

import numpy as np
import psutil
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


def play(seconds, degree, rounds, app=None, timeout=3600, **strategy):
    strategy = safl.FedSaSync(semiasync_deg=degree, **{"polling_interval": 0} | strategy)
    return strategy.start(grid_of(seconds, app), model(0), rounds, timeout)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def still_running(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if alive(process)]

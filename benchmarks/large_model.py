"""The server's CPU time for one round of ten replies with 100 million weights each."""

import logging
import sys
import time

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

import safl

CLIENTS, LAYERS, WEIGHTS_IN_A_LAYER = 10, 25, 4_000_000
STRATEGIES = {
    "Flower's FedAvg": lambda: FedAvg(fraction_evaluate=0),
    "FedSaSync": lambda: safl.FedSaSync(semiasync_deg=CLIENTS, fraction_evaluate=0),
    "FedBuff": lambda: safl.FedBuff(semiasync_deg=CLIENTS, fraction_evaluate=0),
}


def seconds_for_a_round(name, rounds=3):
    """Clients return the model that they were sent, which costs them nothing."""
    app = ClientApp()

    @app.train()
    def train(message, context):
        metrics = MetricRecord({"num-examples": 10})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)

    logging.getLogger("flwr").setLevel(logging.ERROR)
    rng = np.random.default_rng(0)
    arrays = ArrayRecord([rng.random(WEIGHTS_IN_A_LAYER, np.float32) for _ in range(LAYERS)])
    began = time.process_time()
    STRATEGIES[name]().start(safl.VirtualGrid(app, CLIENTS), arrays, rounds)
    return (time.process_time() - began) / rounds


if __name__ == "__main__":
    print(seconds_for_a_round(sys.argv[1]))

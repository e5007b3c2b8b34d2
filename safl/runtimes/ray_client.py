"""The ClientApp in Ray's actors. Each message names its experiment, so one Ray serves many."""

import json
import time
from functools import lru_cache
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from safl.experiment import Experiment
from safl.fleet import delay_mod
from safl.learning.client import client_app
from safl.learning.data import Data
from safl.runs.assembly import build_fleet

_OVERLAP_SECONDS = 0.3

app = ClientApp()


def describe(experiment: Experiment, data: Data | None) -> ConfigRecord:
    folder = str(data.folder) if data else ""
    return ConfigRecord({"experiment": json.dumps(experiment.settings()), "data": folder})


@lru_cache(maxsize=1)
def _build(settings: str, folder: str) -> ClientApp:
    experiment = Experiment(**json.loads(settings))
    data = Data(Path(folder)) if folder else None
    return client_app(experiment, data, mods=[delay_mod(build_fleet(experiment, data))])


def _app_for(message: Message) -> ClientApp:
    config = message.content["config"]
    return _build(str(config["experiment"]), str(config["data"]))


@app.train()
@app.evaluate()
def forward(message: Message, context: Context) -> Message:
    return _app_for(message)(message, context)


@app.query()
def warm_up(message: Message, context: Context) -> Message:
    """Loads the experiment, forgets the last one, and tells when this actor was busy."""
    _app_for(message)
    context.state.clear()
    start = time.time()
    time.sleep(_OVERLAP_SECONDS)
    metrics = MetricRecord({"span": [start, time.time()]})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)

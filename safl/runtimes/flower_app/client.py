"""The ClientApp on a wall clock. Each message names its experiment, so a node serves many."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from safl.experiments.assembly import build_clients, build_fleet
from safl.experiments.experiment import Experiment
from safl.fleet.emulation import RESOURCES, TIMING_RECORD, delay_mod
from safl.flower_internals import allow_concurrent_clients
from safl.learning.data import Data, load_data

_OVERLAP_SECONDS = 0.3
_LONGEST_WAIT_SECONDS = 10.0

# Flower's simulation loads this module just before it makes its pool of threads.
allow_concurrent_clients()

_latest: dict[tuple[str, str], ClientApp] = {}


def describe(experiment: Experiment, data: Data | None) -> ConfigRecord:
    """What the server tells clients. Each finds the data for itself."""
    fingerprint = data.about["fingerprint"] if data else ""
    return ConfigRecord({"experiment": json.dumps(experiment.settings()), "data": fingerprint})


def new_app(experiments: Sequence[Experiment] = ()) -> ClientApp:
    """It brings along those of `experiments` that hold a user's code, which it may not import."""
    known = {json.dumps(each.settings()): each for each in experiments if each.own_code}
    app = ClientApp()

    @app.train()
    @app.evaluate()
    @app.query(RESOURCES)
    def forward(message: Message, context: Context) -> Message:
        return _with_ray_node(_app_for(message, known)(message, context))

    @app.query()
    def warm_up(message: Message, context: Context) -> Message:
        """Loads the experiment, forgets the last one, and tells when this client was busy."""
        _app_for(message, known)
        context.state.clear()
        start = time.time()
        reply_at: Any = message.content["config"].get("reply-at", 0.0)
        # The cap is for a node whose clock is behind the server's.
        time.sleep(min(max(reply_at - start, _OVERLAP_SECONDS), _LONGEST_WAIT_SECONDS))
        metrics = MetricRecord({"span": [start, time.time()]})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def _app_for(message: Message, known: dict[str, Experiment]) -> ClientApp:
    config = message.content["config"]
    settings, fingerprint = key = str(config["experiment"]), str(config["data"])
    if key not in _latest:
        experiment = known.get(settings) or Experiment.from_settings(json.loads(settings))
        data = load_data(experiment.dataset_name, fingerprint) if experiment.train else None
        _latest.clear()
        _latest[key] = build_clients(experiment, data).app(
            [delay_mod(build_fleet(experiment, data))]
        )
    return _latest[key]


def _with_ray_node(reply: Message) -> Message:
    ray = sys.modules.get("ray")
    if ray and ray.is_initialized() and reply.has_content() and TIMING_RECORD in reply.content:
        reply.content[TIMING_RECORD]["ray-node"] = ray.get_runtime_context().get_node_id()[:8]
    return reply


app = new_app()

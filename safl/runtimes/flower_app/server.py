"""The ServerApp. Its run config is the settings of an Experiment, `out` and `checked`."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.serverapp import Grid, ServerApp

from safl.errors import SaflError
from safl.experiments.assembly import Work, build_clients, first_model, play
from safl.experiments.experiment import Experiment
from safl.experiments.unused import refuse_unused
from safl.flower_internals import is_simulation
from safl.learning.data import load_data
from safl.runtimes.flower_app.client import describe
from safl.server.link import link_to
from safl.server.tables import SemiAsyncResult
from safl.store.folder import begin_in, finish_in
from safl.store.record import as_run

_WARM_UP_ATTEMPTS = 10
_WARM_UP_TIMEOUT_SECONDS = 900
_LINE_UP_SECONDS = 8.0  # for a SuperNode to look for work, and to start a process for it

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    # A run config has only scalars: "" leaves a default, and a list or a table is JSON text.
    settings = {
        key: json.loads(value) if str(value).startswith(("[", "{")) else value  # type: ignore[arg-type]
        for key, value in context.run_config.items()
        if value != "" and key not in ("out", "checked")
    }
    experiment = Experiment(**settings, runtime="flwr-ray" if is_simulation(grid) else "supernodes")
    if not context.run_config["checked"]:  # by the sweep that it is a part of
        refuse_unused([experiment])
    data = load_data(experiment.dataset_name) if experiment.train else None
    out = Path(str(context.run_config["out"])).resolve()
    begin_in(out, experiment, data)
    finish_in(out, as_run(experiment, data, play_on_wall_clock(Work(experiment, data, out), grid)))
    print(f"Results are in {out}")


def play_on_wall_clock(work: Work, grid: Grid) -> SemiAsyncResult:
    config = describe(work.experiment, work.data)
    if is_simulation(grid):
        warm_up(grid, work.experiment.num_clients, config)
    elif not (work.experiment.train or work.experiment.min_available_nodes):
        _line_up(grid, work.experiment, config)
    test = build_clients(work.experiment, work.data).test
    return play(work, grid, first_model(work.experiment), config, test)


def warm_up(grid: Grid, num_clients: int, config: ConfigRecord) -> None:
    """Returns once all clients have run at the same moment, so that no run measures a queue."""
    link_to(grid).wait_for_nodes(num_clients, f"num-clients is {num_clients}", timeout=0)
    if (nodes := len(list(grid.get_node_ids()))) > num_clients:
        raise SaflError(f"num-clients is {num_clients}, but the grid has {nodes} nodes.")
    for _ in range(_WARM_UP_ATTEMPTS):
        replies = list(
            grid.send_and_receive(_queries(grid, config), timeout=_WARM_UP_TIMEOUT_SECONDS)
        )
        if failure := next((reply for reply in replies if reply.has_error()), None):
            raise SaflError(f"A client could not start: {failure.error.reason}")
        spans = np.array([reply.content["metrics"]["span"] for reply in replies])
        if len(spans) == num_clients and spans[:, 0].max() < spans[:, 1].min():
            return
    raise SaflError(f"Ray could not run {num_clients} clients at once. Give it more CPUs.")


def _line_up(grid: Grid, experiment: Experiment, config: ConfigRecord) -> None:
    """Have all SuperNodes reply at one moment, so that timing runs all start alike.

    A node looks for work every 3 s, counted from its last reply, or else from its start.
    """
    link, size = link_to(grid), experiment.num_clients
    link.wait_for_nodes(size, f"num-clients is {size}", experiment.timeout)
    config = ConfigRecord({**config, "reply-at": time.time() + _LINE_UP_SECONDS})
    waiting = {key for key in link.push(_queries(grid, config)) if key}
    deadline = link.now + 3 * _LINE_UP_SECONDS
    while waiting and link.now < deadline:  # send_and_receive would look only every 3 s itself
        link.sleep(0.05)
        waiting -= {key for key, _ in link.pull(waiting)}


def _queries(grid: Grid, config: ConfigRecord) -> list[Message]:
    content = RecordDict({"config": config})
    return [Message(content, node, MessageType.QUERY) for node in grid.get_node_ids()]

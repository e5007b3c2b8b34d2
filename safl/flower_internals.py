"""Uses of Flower's private names. tests/runtimes/test_flower_internals.py guards them."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode, SType
from flwr.serverapp import Grid
from flwr.serverapp.strategy import fedavg, fedxgb_cyclic, strategy_utils
from flwr.serverapp.strategy import strategy as stock_loop
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = ["ErrorCode", "Run", "SType"]

FIRST_NODE_ID = SUPERLINK_NODE_ID + 1


def claim_server_identity() -> int:
    """Let this process create messages outside a ServerApp. Returns the run id in force."""
    try:
        return TaskIdentity.run_id
    except RuntimeError:
        TaskIdentity.run_id = TaskIdentity.task_id = 1
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        return TaskIdentity.run_id


def set_message_id(message: Message, message_id: str) -> None:
    message.metadata.__dict__["_message_id"] = message_id


def let_grids_keep_time(kind: type[Any]) -> None:
    """Flower's strategies poll for replies and nodes on the wall clock. Such a grid has its own."""
    polling = stock_loop.send_and_receive  # type: ignore[attr-defined]

    def send_and_receive(grid: Grid, messages: Any, timeout: float) -> Any:
        if isinstance(grid, kind):
            return grid.send_and_receive(messages, timeout=timeout)
        return polling(grid, messages, timeout)

    sampling = strategy_utils.sample_nodes

    def sample_nodes(grid: Grid, min_available_nodes: int, sample_size: int) -> Any:
        if isinstance(grid, kind):
            grid.wait_for_nodes(max(min_available_nodes, sample_size))
        return sampling(grid, min_available_nodes, sample_size)

    vars(stock_loop)["send_and_receive"] = send_and_receive
    for module in (strategy_utils, fedavg, fedxgb_cyclic):
        vars(module)["sample_nodes"] = sample_nodes


def has_main(server_app: Any) -> bool:
    """Otherwise it is of Flower's older interface."""
    return server_app._main is not None


def is_simulation(grid: Grid) -> bool:
    """Whether `grid` belongs to Flower's simulation engine."""
    return any(kind.__name__ == "InMemoryGrid" for kind in type(grid).__mro__)


def seconds_spent_starting() -> float:
    """The age of this process if a SuperNode started it for one message, and otherwise 0."""
    if Path(sys.argv[0]).stem != "flwr-clientapp":
        return 0.0
    import psutil

    born = psutil.Process().create_time()
    if sys.platform == "linux":  # it counts from a boot time that is cut to whole seconds
        return time.clock_gettime(time.CLOCK_BOOTTIME) - (born - psutil.boot_time())
    return time.time() - born


def reply_signal(simulation: Any) -> Event:
    """An event that is set whenever the simulation engine stores a reply for its grid."""
    state = simulation.state
    if "safl_signal" not in vars(state):
        state.safl_signal, store = Event(), state.store_messages

        def store_and_signal(messages: list[Message]) -> Any:
            stored = store(messages)
            if any(each.metadata.reply_to_message_id for each in messages):
                state.safl_signal.set()
            return stored

        state.store_messages = store_and_signal
    return state.safl_signal


def retry_downloads_sooner() -> None:
    """A SuperLink lists a reply before its arrays are uploaded, and a pull then sleeps for 1 s."""
    defaults: Any = pull_objects.__kwdefaults__
    defaults["initial_backoff"] = 0.02  # it still doubles with each try


def allow_concurrent_clients() -> None:
    """Lift the cap of cores + 4 clients at once, if this process runs the simulation engine."""
    if engine := sys.modules.get("flwr.server.superlink.fleet.vce.vce_api"):
        # A thread starts only for each actor, so the number is merely a ceiling.
        engine.__dict__["ThreadPoolExecutor"] = partial(ThreadPoolExecutor, max_workers=100_000)

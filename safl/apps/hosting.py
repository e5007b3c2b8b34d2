"""Runs a ServerApp up to its strategy's `start`, which is then the caller's to play."""

import sys
from collections.abc import Callable
from contextlib import ExitStack, chdir
from dataclasses import dataclass, field
from inspect import signature
from typing import Any, NamedTuple
from unittest.mock import patch
from uuid import uuid4

from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp import strategy as flower

from safl.apps.project import Project
from safl.errors import SaflError
from safl.fleet.emulation import is_training
from safl.flower_internals import has_main
from safl.server.loop import EvaluateFn, ShouldStop
from safl.server.tables import SemiAsyncResult
from safl.strategies.strategy import Strategy
from safl.virtual.execution import seeded
from safl.virtual.grid import VirtualGrid

_NO_START = (
    "The ServerApp {}, so safl cannot tell its rounds. Have it call start() of a strategy from "
    "flwr.serverapp.strategy, or play its loop yourself on a safl.VirtualGrid."
)


class Start(NamedTuple):
    """A call of `start`, as the app made it."""

    strategy: Any
    initial_arrays: ArrayRecord
    num_rounds: int | None
    timeout: float
    train_config: ConfigRecord | None
    evaluate_config: ConfigRecord | None
    evaluate_fn: EvaluateFn | None
    should_stop: ShouldStop | None


class _Played(BaseException):
    """Ends the ServerApp, which would go on to save its model over the user's own."""


_loaded: dict[str, ClientApp] = {}  # this process's, by run


@dataclass
class Clients:
    """The app's ClientApp, which each process imports for itself."""

    project: Project
    seed: int
    run: str = field(default_factory=lambda: uuid4().hex)

    def __call__(self, message: Message, context: Context) -> Message:
        with chdir(self.project.folder):
            return self.app()(message, context)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker imports the app as it starts, when no task waits for it yet."""
        vars(self).update(state)
        self.app()

    def app(self) -> ClientApp:
        if self.run not in _loaded:
            _loaded.clear()
            _loaded[self.run] = _component(self.project, "clientapp", ClientApp, self.seed)
        return _loaded[self.run]


def host(
    clients: Clients,
    grid: VirtualGrid,
    run_config: dict[str, Any],
    play: Callable[[Start], SemiAsyncResult],
) -> SemiAsyncResult:
    project, seed = clients.project, clients.seed
    server = _component(project, "serverapp", ServerApp, seed)
    if not has_main(server):
        raise SaflError(
            "The ServerApp has a server_fn or a strategy of Flower's older interface, whose rounds "
            "safl cannot play. Move it to @app.main() and flwr.serverapp.strategy."
        )
    clients.app()
    context = Context(grid.run.run_id, 0, {}, RecordDict(), run_config)
    with chdir(project.folder), seeded(seed), ExitStack() as patches:

        def taking_over(start: Any) -> Any:
            def played(*arguments: Any, **keywords: Any) -> None:
                (call := signature(start).bind(*arguments, **keywords)).apply_defaults()
                patches.close()
                given = call.arguments | {"strategy": call.arguments["self"]}
                raise _Played(play(Start(*(given[name] for name in Start._fields))))

            return played

        def push_no_training(messages: Any) -> list[str]:
            if any(map(is_training, messages := list(messages))):
                raise SaflError(_NO_START.format("sends training messages itself"))
            return VirtualGrid.push_messages(grid, messages)

        for kind in (flower.Strategy, Strategy):
            patches.enter_context(patch.object(kind, "start", taking_over(kind.start)))
        patches.enter_context(patch.object(grid, "push_messages", push_no_training))
        try:
            server(grid, context)
        except _Played as played:
            return played.args[0]
        except SaflError:
            raise
        except Exception as error:
            raise SaflError(f"The ServerApp failed with {type(error).__name__}: {error}") from error
    raise SaflError(_NO_START.format("ended without starting a strategy"))


def _component(project: Project, name: str, kind: type, seed: int) -> Any:
    had_torch = "torch" in sys.modules
    with chdir(project.folder), seeded(seed):
        found = project.load(name)
    if not had_torch and "torch" in sys.modules:  # it was not seeded for the app's own imports
        return _component(project, name, kind, seed)
    if not isinstance(found, kind):
        raise SaflError(f"The app's {name} must be a {kind.__name__}, not {found!r:.60}.")
    return found

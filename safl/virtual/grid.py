"""A Flower Grid that runs any ClientApp on a simulated clock."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Set
from dataclasses import fields
from typing import Any, NamedTuple

from flwr.app import Context, Error, Message, RecordDict, UserConfig
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from safl.errors import SaflError
from safl.fleet import Fleet, Latency
from safl.fleet.emulation import CRASH, LOCAL_STEPS, bytes_in, in_config, is_training, report_timing
from safl.fleet.file import pickup_wait
from safl.fleet.spells import Attendance
from safl.flower_internals import (
    FIRST_NODE_ID,
    Run,
    claim_server_identity,
    let_grids_keep_time,
    set_message_id,
)
from safl.own_code.digest import digests_by_name, shallow_digest
from safl.records import copy_content, with_content
from safl.virtual.ahead import Ahead, InStacks, StackingApp
from safl.virtual.execution import Call, NodeWork, execute_here

# Time is counted in whole ticks, so twenty polls of 0.05 s end at exactly 1 s.
_TICKS_PER_SECOND = 1_000_000

# Of a Fleet's fields. Checkpoints that lack a key still resume, but not those in which one differs.
_UNDER_THEIR_OWN_KEY = (
    *("steps_per_task", "overhead", "down_mbps", "up_mbps", "model_megabytes", "spells"),
)


def _ticks(seconds: float) -> int:
    return round(seconds * _TICKS_PER_SECOND)


def _address(message: Message) -> tuple[int, str, str]:
    return message.metadata.dst_node_id, message.metadata.message_type, message.metadata.group_id


def _ahead_for(app: ClientApp, contexts: dict[int, Context], workers: int) -> Ahead | None:
    if isinstance(app, StackingApp):
        return InStacks(app, contexts)
    if workers == 1:
        return None
    from safl.virtual.workers import InWorkers  # one worker needs no joblib

    return InWorkers(app, contexts, workers)


class _Pending(NamedTuple):
    call: Call
    seconds: float
    due_tick: int
    crashes: bool


class VirtualGrid(Grid):
    """Runs `client_app` on `num_nodes` nodes, with time passing only when the server waits.

    A training reply is due `latency(client, task)` seconds after its push; `inf` never replies.
    A `Fleet` in its place adds links, absences and faults. Other messages are answered at once.

    A message is computed when its reply is pulled, or with several `workers` (processes) shortly
    before. That is on one thread, and with the global generators of Python, NumPy and torch seeded
    for it, so results depend on `seed` and not on the number of workers.

    An idle SuperNode looks for work only every 3 s. `node_poll_seconds` adds that wait.
    """

    def __init__(
        self,
        client_app: ClientApp,
        num_nodes: int,
        latency: Latency | Fleet = lambda client, task: 1.0,
        *,
        run_config: UserConfig | None = None,
        node_poll_seconds: float = 0.0,
        seed: int = 0,
        workers: int = 1,
    ) -> None:
        if num_nodes < 1 or workers < 1:
            raise SaflError(f"num_nodes ({num_nodes}) and workers ({workers}) must be at least 1.")
        self._client_app = client_app
        self._fleet = Fleet.of(latency)
        self._fleet.check_clients(num_nodes)
        self._needs_sizes = self._fleet.needs_sizes
        self._node_poll_seconds = node_poll_seconds
        self._replied_at: dict[int, float] = {}
        self._seed, self._run_config = seed, dict(run_config or {})
        self._run = Run.create_empty(claim_server_identity())
        self._contexts = {
            FIRST_NODE_ID + client: Context(
                run_id=self._run.run_id,
                node_id=FIRST_NODE_ID + client,
                node_config={"partition-id": client, "num-partitions": num_nodes},
                state=RecordDict(),
                run_config=dict(run_config or {}),
            )
            for client in range(num_nodes)
        }
        self.all_node_ids = self._listed = tuple(self._contexts)
        self._attendance = self.attendance()
        self._ahead = _ahead_for(client_app, self._contexts, workers)
        self._tick = 0
        self._messages_pushed = 0
        self._sent = Counter[tuple[int, bool]]()
        self._pending: dict[str, _Pending] = {}
        self._arrivals: list[tuple[int, int]] = []  # a heap of due ticks, with message numbers
        self._due: dict[str, None] = {}  # taken off that heap, and not yet pulled
        # Where the upload follows a reply's size, a task falls due twice: computed, and then sent.
        self._computing: dict[str, float] = {}  # with the time of its push
        self._uploading: dict[str, Message] = {}  # with its reply

    # Flower's Grid

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        """Those that are available now."""
        if self._attendance and self._attendance.advance(self.now):
            away = self._attendance.away
            self._listed = tuple(n for n in self.all_node_ids if n - FIRST_NODE_ID not in away)
        return self._listed

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        """As in Flower, a message to an unknown node gets an empty id."""
        # Flower's strategies reuse their records, so what is computed later needs a copy.
        ids, original, copy = [], None, None
        for message in list(messages):
            if (node := message.metadata.dst_node_id) in self._contexts:
                if (content := message.content) is not original:
                    original, copy = content, copy_content(content)
                ids.append(self._push(message, node - FIRST_NODE_ID, copy))  # type: ignore[arg-type]
            else:
                ids.append("")
        return ids

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> list[Message]:
        """Replies to these messages, or to any, in the order in which they fell due."""
        ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        wanted = self._pending if ids is None else ids if isinstance(ids, Set) else set(ids)
        due = {key: self._pending[key] for key in self.due_among(wanted)}
        replies = self._answer(due)
        for key, pending in due.items():
            self.abandon(key)
            _, client, _, training = pending.call.seed_key
            if training:
                report_timing(replies[key], client, pending.seconds)
        return [replies[key] for key in due]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        message_ids = list(filter(None, self.push_messages(messages)))
        deadline = self.now + (math.inf if timeout is None else timeout)
        for _ in range(1 + self._needs_sizes):  # until they are computed, and then sent
            pending = map(self._pending.get, message_ids)
            last_tick = max((each.due_tick if each else math.inf for each in pending), default=0)
            self.sleep(min(last_tick / _TICKS_PER_SECOND, deadline) - self.now)
            self._note_due()
        replies = self.pull_messages(message_ids)
        for message_id in message_ids:
            self.abandon(message_id)
        return replies

    # Availability

    def attendance(self) -> Attendance | None:
        """A new record of who is away, by client number, if the fleet has spells."""
        return Attendance(self._fleet.availability) if self._fleet.availability else None

    def wait_for_nodes(self, count: int) -> None:
        """Let time pass until so many are available at once."""
        spells = self._fleet.availability
        all_seen_at = self.now + (spells.period_seconds if spells else 0)
        while len(tuple(self.get_node_ids())) < count:
            if not self._attendance or self._attendance.next_change >= all_seen_at:
                raise SaflError(
                    f"The strategy waits for {count} nodes, and so many are never available at "
                    "once. Ask for fewer."
                )
            self.sleep(self._attendance.next_change - self.now)

    # The clock

    @property
    def now(self) -> float:
        """Virtual seconds since the grid was made."""
        return self._tick / _TICKS_PER_SECOND

    def sleep(self, seconds: float) -> None:
        if seconds == math.inf:
            raise SaflError("The server waits for a reply that never comes. Give it a timeout.")
        self._tick += _ticks(max(seconds, 0.0))

    def due_among(self, message_ids: Container[str]) -> list[str]:
        """Those whose replies can be pulled now."""
        self._note_due()
        return [key for key in self._due if key in message_ids]

    def _note_due(self) -> None:
        while self._arrivals and self._arrivals[0][0] <= self._tick:
            if (key := str(heapq.heappop(self._arrivals)[1])) in self._computing:
                self._begin_upload(key)
            elif key in self._pending:
                self._due[key] = None

    def wait_for_poll(self, interval: float, at_most: float) -> None:
        """Skip to the first poll that finds a new reply, but by `at_most` seconds."""
        while self._arrivals:
            tick, key = self._arrivals[0][0], str(self._arrivals[0][1])
            # The server does nothing before then, so that reply may as well be computed now.
            is_ready = key in self._computing and tick - self._tick <= at_most * _TICKS_PER_SECOND
            if key in self._pending and not is_ready:
                break
            heapq.heappop(self._arrivals)
            if is_ready:
                self._begin_upload(key)
        seconds = at_most
        if self._arrivals:
            step = max(_ticks(interval), 1)
            polls = max(1, -((self._tick - self._arrivals[0][0]) // step))
            seconds = min(seconds, polls * step / _TICKS_PER_SECOND)
        self.sleep(max(seconds, 1 / _TICKS_PER_SECOND))

    def abandon(self, message_id: str) -> None:
        """Forget a message whose reply nobody will pull."""
        self._pending.pop(message_id, None)
        self._due.pop(message_id, None)
        if self._needs_sizes:
            self._computing.pop(message_id, None)
            self._uploading.pop(message_id, None)
        if self._ahead:
            self._ahead.forget(message_id)

    # Checkpoints

    def identity(self) -> dict[str, Any]:
        """What a checkpoint must agree on to be of this grid."""
        fleet = {field.name: getattr(self._fleet, field.name) for field in fields(Fleet)}
        code = digests_by_name([vars(self._client_app), fleet])
        of_clients = [fleet.pop(name) for name in _UNDER_THEIR_OWN_KEY]
        faults = {name: value for name, value in fleet.items() if not callable(value)}
        return {
            "number of nodes": len(self.all_node_ids),
            "seed of the grid": self._seed,
            "run_config": self._run_config,
            "node_poll_seconds": self._node_poll_seconds,
            "fleet": faults,
            "set of links or spells": shallow_digest(of_clients),
            **{f"{name} of the clients": digest for name, digest in code.items()},
        }

    def snapshot(self) -> dict[str, Any]:
        """The time, every node's state and every task in flight, as plain data and records."""
        return {
            "tick": self._tick,
            "messages_pushed": self._messages_pushed,
            "replied_at": self._replied_at,
            "sent": dict(self._sent),
            "states": {node: context.state for node, context in self._contexts.items()},
            "computing": self._computing,
            "uploading": {
                key: reply.content
                if reply.has_content()
                else (reply.error.code, reply.error.reason)
                for key, reply in self._uploading.items()
            },
            "pending": [
                (key, message.content, *_address(message), seed_key, *fate)
                for key, ((message, seed_key), *fate) in self._pending.items()
            ],
        }

    def restore(self, state: dict[str, Any]) -> None:
        if len(state["states"]) != len(self._contexts):
            raise SaflError(
                f"The checkpoint has {len(state['states'])} nodes, and this grid "
                f"{len(self._contexts)}. Use as many, or another folder."
            )
        self._tick, self._messages_pushed = state["tick"], state["messages_pushed"]
        self._sent, self._replied_at = Counter(state["sent"]), state["replied_at"]
        self._pending, self._arrivals, self._due = {}, [], {}
        self._computing, self._uploading = dict(state.get("computing", {})), {}
        self._attendance, self._listed = self.attendance(), self.all_node_ids
        for node, node_state in state["states"].items():
            self._contexts[node].state = node_state
        for key, content, node, kind, group_id, seed_key, *fate in state["pending"]:
            message = Message(content, node, kind, group_id=group_id)
            set_message_id(message, key)
            if (answer := state.get("uploading", {}).get(key)) is not None:
                answer = Error(*answer) if isinstance(answer, tuple) else answer
                self._uploading[key] = Message(answer, reply_to=message)
            if fate[0] < math.inf:  # safl 0.5 also held those that never end, and each one's expiry
                self._hold(key, _Pending(Call(message, seed_key), *fate[:3]))

    def _answer(self, due: dict[str, _Pending]) -> dict[str, Message]:
        replies, by_node = {}, defaultdict[int, list[Call]](list)
        for key, (call, _, _, crashes) in due.items():
            node = FIRST_NODE_ID + call.seed_key[1]
            if crashes:
                replies[key] = Message(Error(*CRASH), reply_to=call.message)
            elif key in self._uploading:
                replies[key] = self._uploading[key]
            elif self._ahead and node not in by_node and (reply := self._ahead.take(key)):
                replies[key] = reply
            else:
                by_node[node].append(call)
        if not by_node:
            return replies
        work = [NodeWork(self._contexts[node], calls) for node, calls in sorted(by_node.items())]
        done = self._ahead.execute(work) if self._ahead else execute_here(self._client_app, work)
        for (_, calls), (context, answers) in zip(work, done, strict=True):
            self._contexts[context.node_id] = context
            keys = [call.message.metadata.message_id for call in calls]
            replies |= dict(zip(keys, answers, strict=True))
        return replies

    def _push(self, message: Message, client: int, content: RecordDict) -> str:
        self._messages_pushed += 1
        message_id = str(self._messages_pushed)
        set_message_id(message, message_id)
        training = is_training(message)
        task = self._sent[client, training]
        self._sent[client, training] += 1
        steps = in_config(message, LOCAL_STEPS)
        size = bytes_in(message) if self._needs_sizes and training else 0
        seconds, crashes = (
            self._fleet.fate(client, task, self.now, steps, size) if training else (0.0, False)
        )
        if crashes and self._fleet.silent_crashes:
            seconds = math.inf
        wait = self._pick_up(client, seconds) if training and seconds < math.inf else 0.0
        call = Call(with_content(message, content), (self._seed, client, task, training))
        if seconds < math.inf:
            due_tick = self._tick + _ticks(seconds + wait)
            self._hold(message_id, _Pending(call, seconds, due_tick, crashes))
            if self._needs_sizes and training and not crashes:
                self._computing[message_id] = self.now
        return message_id

    def _begin_upload(self, key: str) -> None:
        pending, sent_at = self._pending[key], self._computing.pop(key)
        reply, client = self._answer({key: pending})[key], pending.call.seed_key[1]
        ready_at = pending.due_tick / _TICKS_PER_SECOND
        seconds = self._fleet.upload_seconds(client, bytes_in(reply), sent_at, ready_at)
        if seconds == math.inf:
            self.abandon(key)
            return
        if self._node_poll_seconds:
            self._replied_at[client] = ready_at + seconds
        self._uploading[key], due_tick = reply, pending.due_tick + _ticks(seconds)
        self._hold(key, pending._replace(seconds=pending.seconds + seconds, due_tick=due_tick))

    def _pick_up(self, client: int, seconds: float) -> float:
        """How long the client's next task waits until the node finds it."""
        if not self._node_poll_seconds:
            return 0.0
        since = self._replied_at.get(client)
        wait = 0.0 if since is None else pickup_wait(self.now - since, self._node_poll_seconds)
        self._replied_at[client] = self.now + wait + seconds
        return wait

    def _hold(self, message_id: str, pending: _Pending) -> None:
        self._pending[message_id] = pending
        heapq.heappush(self._arrivals, (pending.due_tick, int(message_id)))
        is_to_compute = not (pending.crashes or message_id in self._uploading)
        if self._ahead and pending.call.seed_key[-1] and is_to_compute:
            self._ahead.offer(message_id, pending.call, pending.due_tick)


let_grids_keep_time(VirtualGrid)

"""Computes a ClientApp's replies, with the same result in this process and in a worker."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from zlib import crc32

import numpy as np
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from safl.arrays import one_thread
from safl.flower_internals import ErrorCode
from safl.records import copy_content, with_content


class Call(NamedTuple):
    message: Message
    seed_key: tuple[int, int, int, bool]  # the seed, the client, its task, and whether it trains


class NodeWork(NamedTuple):
    """One node's messages. They run in turn, because they share its state."""

    context: Context
    calls: list[Call]


def execute_here(app: ClientApp, work: list[NodeWork]) -> list[tuple[Context, list[Message]]]:
    states = None if "torch" in sys.modules else [copy_content(c.state) for c, _ in work]
    with isolated():
        done = [
            (context, [_reply(app, call, context) for call in calls]) for context, calls in work
        ]
    if states is None or "torch" not in sys.modules:
        return done
    # The app has only now imported torch, which was neither seeded nor held to one thread.
    for (context, _), state in zip(work, states, strict=True):
        context.state = state
    return execute_here(app, work)


def _reply(app: ClientApp, call: Call, context: Context) -> Message:
    seed_global_generators(*call.seed_key)
    try:
        # Messages share their records, and the app may change those that it is given.
        reply = app(with_content(call.message, copy_content(call.message.content)), context)
        if reply.has_content():  # the app may keep and change the records that it returned
            reply.content = copy_content(reply.content)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=call.message)
    return reply


def seed_global_generators(*keys: int) -> None:
    _seed_global_generators(crc32(repr(keys).encode()))


def _seed_global_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_available():  # `torch.manual_seed` would take long to find that out
            torch.cuda.manual_seed_all(seed)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with isolated():
        _seed_global_generators(seed)
        yield


@contextmanager
def isolated() -> Iterator[None]:
    """Compute on one thread, as sums depend on the count, then restore the global generators."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        restore.enter_context(one_thread())
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state())
            restore.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)
        yield

"""Flower's messages and records, made without its checks.

Those take about half of a simulated task's time. Give these functions only values of the right
types. They rely on Flower's private names, as `flower_internals` does.
"""

import time
from functools import lru_cache
from operator import index
from typing import Any

from flwr.app import (
    DEFAULT_TTL,
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    Metadata,
    MetricRecord,
    RecordDict,
)
from flwr.supercore.task_identity import TaskIdentity

_EMPTY = {kind: vars(kind()) for kind in (ArrayRecord, ConfigRecord, MetricRecord, RecordDict)}


def record[Kind](kind: type[Kind], values: dict[str, Any]) -> Kind:
    made = object.__new__(kind)
    made.__dict__.update(_EMPTY[kind], _data=values)  # type: ignore[index]
    return made


def held_in(record: Any) -> dict[str, Any]:
    """Its own dict, which is quicker to use."""
    return record._data


def records_in(message: Message) -> dict[str, Any]:
    """By name. An error has none."""
    content = message.__dict__["_content"]
    return {} if content is None else content._data


def array(dtype: str, shape: tuple[int, ...], stype: str, data: bytes) -> Array:
    made = object.__new__(Array)
    made.__dict__.update(dtype=dtype, shape=shape, stype=stype, data=data)
    return made


def copy_content(content: RecordDict) -> RecordDict:
    """A copy that shares only immutable values, such as the arrays' bytes."""
    return record(RecordDict, {name: _copy(each) for name, each in held_in(content).items()})


def with_content(message: Message, content: RecordDict, **changes: Any) -> Message:
    """A copy with its own metadata."""
    metadata, own = object.__new__(Metadata), object.__new__(Message)
    metadata.__dict__.update(message.__dict__["_metadata"].__dict__, **changes)
    own.__dict__.update(_metadata=metadata, _content=content, _error=None)
    return own


def instruction(content: RecordDict, node: int, kind: str, group: str) -> Message:
    like = _first_instruction(kind, TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id)
    return with_content(
        like, content, _dst_node_id=index(node), _group_id=group, _created_at=time.time()
    )


def reply_to(message: Message, content: RecordDict) -> Message:
    asked = message.__dict__["_metadata"].__dict__
    return with_content(
        message,
        content,
        _message_id="",
        _reply_to_message_id=asked["_message_id"],
        _src_node_id=asked["_dst_node_id"],
        _dst_node_id=asked["_src_node_id"],
        _src_task_id=asked["_dst_task_id"],
        _dst_task_id=asked["_src_task_id"],
        _created_at=time.time(),
        _ttl=DEFAULT_TTL,
    )


@lru_cache(maxsize=8)
def _first_instruction(kind: str, *sender: int) -> Message:
    return Message(RecordDict(), 0, kind)


def _copy(original: Any) -> Any:
    values = held_in(original).copy()
    for key, value in values.items():
        if type(value) is list:
            values[key] = value.copy()
        elif type(value) is Array:
            values[key] = array(value.dtype, value.shape, value.stype, value.data)
    made = object.__new__(type(original))
    made.__dict__.update(vars(original), _data=values)
    return made

"""Makes sure that other processes run the user's code as it is in this one."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from safl.own_code.reach import Reach, is_tensor, tensor_hooks


@contextmanager
def by_value(codes: list[Any]) -> Iterator[bool]:
    """Yields whether these travel whole. If not, only this process can run them as they are.

    A worker that imported them would get what their files held when it first did so.
    """
    with ExitStack() as registered:
        for name in {name for code in codes for name in modules_of(code)}:
            if name not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(module := sys.modules[name])
                registered.callback(cloudpickle.unregister_pickle_by_value, module)
        if not (is_whole := all(map(_travels_whole, codes))):
            registered.close()
        yield is_whole


def modules_of(code: Any) -> set[str]:
    """The names of the user's modules that `code` reaches."""
    reach = Reach(code, deep=False)
    own = (value for value, _ in reach if reach.is_own(value))
    names = {v.__name__ if isinstance(v, ModuleType) else v.__module__ for v in own}
    return {name for name in names if name in sys.modules and name not in ("__main__", "builtins")}


def has_tensor_hooks(code: Any) -> bool:
    return any(is_tensor(value) and tensor_hooks(value) for value, _ in Reach(code, deep=False))


def _travels_whole(code: Any) -> bool:
    reach = Reach(code, deep=False)
    functions = (v for v, _ in reach if isinstance(v, FunctionType) and reach.is_own(v))
    if has_tensor_hooks(code) or any(map(reach.imports, functions)):
        return False
    try:
        cloudpickle.dumps(code)
    except pickle.PicklingError, TypeError, RuntimeError:
        return False
    return True

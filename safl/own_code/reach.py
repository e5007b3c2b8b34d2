"""All that a user's code reaches: its constants, globals, closures, helpers and attributes."""

import dis
import importlib
import importlib.util
import io
import re
import sys
import sysconfig
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

SCALARS = (type(None), bool, int, float, complex, str, bytes, range, type(...))

LIBRARIES = {"builtins", "flwr", "safl", "torch", "torchvision"}
_WITHOUT_SETTINGS = (io.IOBase, type(threading.Lock()), type(threading.RLock()))
_REACHING_ANYTHING = {"eval", "exec", "globals", "__import__"}
_HEAP_TYPE = 1 << 9


class Again(NamedTuple):
    """Stands for the object that was met at this position."""

    position: int


class Reach:
    """A walk from `root`. Unless it is `deep`, it does not enter the objects of libraries."""

    def __init__(self, root: Any, deep: bool = True) -> None:
        self._root, self._deep = root, deep

    def __iter__(self) -> Iterator[tuple[Any, list[Any] | None]]:
        """Each value with its parts, in an order that is the same in every process.

        The parts are None if they cannot be known.
        """
        met: dict[int, tuple[int, Any]] = {}  # it keeps them alive, so that no id is used twice
        waiting = [self._root]
        while waiting:
            value = waiting.pop()
            if type(value) in SCALARS:
                yield value, []
            elif id(value) in met:
                yield Again(met[id(value)][0]), []
            else:
                if type(value) not in (tuple, frozenset, CodeType):  # Python shares these at will
                    met[id(value)] = len(met), value
                parts = self._parts(value)
                yield value, parts
                waiting.extend(reversed(parts or ()))

    def is_own(self, value: Any) -> bool:
        """Whether a function, class or module is the user's."""
        if isinstance(value, FunctionType):
            return is_own_module(value.__globals__.get("__name__", "__main__"))
        if isinstance(value, type):
            is_typed_in = value.__module__ == "builtins" and value.__flags__ & _HEAP_TYPE
            return bool(is_typed_in) or is_own_module(value.__module__)
        return isinstance(value, ModuleType) and is_own_module(value.__name__)

    def variables(self, value: FunctionType | type | ModuleType) -> dict[str, Any]:
        """What the user's function reads from outside itself, or their class or module holds."""
        if not isinstance(value, FunctionType):
            return {name: v for name, v in sorted(vars(value).items()) if _is_written(name, v)}
        names = dict.fromkeys(global_names(value.__code__, "LOAD_GLOBAL", "LOAD_NAME"))
        found = {name: value.__globals__[name] for name in names if name in value.__globals__}
        return found | _closure(value) | self.imports(value)

    def imports(self, function: FunctionType) -> dict[str, ModuleType]:
        """The user's modules that it imports only once it is called."""
        found = {}
        for name in _imported_names(function.__code__):
            with suppress(ImportError):
                whole = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
                if is_own_module(whole):
                    found[whole] = importlib.import_module(whole)
        return found

    def _parts(self, value: Any) -> list[Any] | None:
        if isinstance(value, FunctionType | type | ModuleType):
            return self._of_own(value) if self.is_own(value) else _of_library(value)
        if isinstance(value, CodeType):
            signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
            text = value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
            return [*signature, *text, value.co_freevars]
        if type(value) in (list, tuple):
            return list(value)
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if type(value) in (dict, MappingProxyType):
            return [each for pair in value.items() for each in pair]
        if isinstance(value, np.ndarray):
            return [str(value.dtype), value.shape, *(value.flat if value.dtype == object else ())]
        if is_tensor(value):
            return [str(value.dtype), value.requires_grad, tensor_hooks(value), vars(value)]
        return self._of_object(value)

    def _of_own(self, value: FunctionType | type | ModuleType) -> list[Any] | None:
        if not isinstance(value, FunctionType):
            return [getattr(value, "__bases__", ()), self.variables(value)]
        if _REACHING_ANYTHING.intersection(global_names(value.__code__, "LOAD_GLOBAL")):
            return None
        defaults = value.__defaults__, value.__kwdefaults__
        return [value.__code__, *defaults, vars(value), self.variables(value)]

    def _of_object(self, value: Any) -> list[Any] | None:
        kind, attributes = type(value), getattr(value, "__dict__", {})
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
            return [value.__qualname__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, staticmethod | classmethod) or "__wrapped__" in attributes:
            return [kind, value.__wrapped__]
        if is_layer(value):  # torch numbers hooks across the whole process
            hooks = {name for name in attributes if name.startswith("_") and "_hooks" in name}
            numbered = [list(attributes[name].values()) for name in sorted(hooks)]
            return [kind, numbered, {n: v for n, v in attributes.items() if n not in hooks}]
        is_plain = isinstance(value, dict | list | tuple | set | deque | partial | SimpleNamespace)
        is_plain |= kind.__module__ == "safl.fleet"  # a Fleet holds the user's functions
        if isinstance(value, _WITHOUT_SETTINGS) or not (
            self._deep or is_plain or self.is_own(kind)
        ):
            return [kind]
        try:
            recipe = value.__reduce_ex__(4)  # as pickle would take it apart
        except Exception:  # each class refuses with an error of its own
            return [kind, attributes] if attributes else None
        if isinstance(recipe, str):
            return [kind, recipe]
        return [kind, *(list(part) if isinstance(part, Iterator) else part for part in recipe)]


def is_own_module(name: str) -> bool:
    package = name.partition(".")[0]
    return package == "__main__" or not (package in LIBRARIES or _is_installed(package))


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_layer(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def tensor_hooks(tensor: Any) -> list[Any]:
    """Neither a copy nor a pickle of the tensor has them."""
    kinds = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [hook for hooks in kinds for hook in (hooks or {}).values()]


def global_names(code: CodeType, *operations: str) -> list[str]:
    return [step.argval for step in _instructions(code) if step.opname in operations]


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    own = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    return [*own, *(step for each in inner for step in _instructions(each))]


def _imported_names(code: CodeType) -> Iterator[str]:
    """`from a import b` may name a module a.b."""
    steps = _instructions(code)
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            yield (name := "." * level.argval + step.argval)
            yield from (name + "." * bool(step.argval) + each for each in members.argval or ())


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    return found


def _of_library(value: FunctionType | type | ModuleType) -> list[Any]:
    """Its name. A decorator or a factory also holds what the user gave it."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    given = _closure(value) if isinstance(value, FunctionType) else {}
    return [value.__module__, value.__qualname__, *given.values()]


def _is_written(name: str, value: Any) -> bool:
    """Python and libraries add attributes of their own, some only on first use."""
    if name.startswith("__annotate"):  # it holds the whole class, and acts on no run
        return False
    is_special = name.startswith("__") and name.endswith("__")
    if is_special:
        return isinstance(value, FunctionType | staticmethod | classmethod) or "fields" in name
    return name != "_abc_impl"


@lru_cache(maxsize=1024)
def _is_installed(package: str) -> bool:
    if package in sys.stdlib_module_names:
        return True
    module = sys.modules.get(package)
    spec = getattr(module, "__spec__", None) if module else importlib.util.find_spec(package)
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    folders = {sysconfig.get_path("purelib"), sysconfig.get_path("platlib")}
    paths = [Path(place) for place in places if place]
    is_in_the_usual_place = any(
        str(parent) in folders or parent.name in ("site-packages", "dist-packages")
        for path in paths
        for parent in path.parents
    )
    return is_in_the_usual_place or any(map(_is_in_a_record, paths))


def _is_in_a_record(path: Path) -> bool:
    """As after `pip install --target`, which lists what it wrote beside the package."""
    entry = re.compile(rf"^{re.escape(path.name)}[/,]", re.MULTILINE)
    records = path.parent.glob("*.dist-info/RECORD")
    return any(entry.search(record.read_text("utf-8")) for record in records)

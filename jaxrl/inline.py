"""Functions, classes and rows that are passed from Python, where a config would name them."""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

PREFIX = "<python "


class InlineObject(str):
    """Carries an object through a config, in which it reads, compares and is saved as its description."""

    value: Any

    @classmethod
    def of(cls, value: Any, description: str) -> "InlineObject":
        given = cls(description)
        given.value = value
        return given

    @classmethod
    def code(cls, function: Callable[..., Any]) -> "InlineObject":
        """Code that cannot be imported is described by a fingerprint, so that an edited cell resumes no older run."""
        inner = function.func if isinstance(function, functools.partial) else function
        module = getattr(inner, "__module__", "")
        name = getattr(inner, "__name__", type(inner).__name__)
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not function:
            digest = hashlib.sha256(repr(list(_traits(function, module, set()))).encode())
            module = f"{PREFIX}{digest.hexdigest()[:8]}>"
        return cls.of(function, f"{module}:{name.strip('<>')}")


def _traits(value: Any, home: str, seen: set[int]) -> Iterator[Any]:
    """Yields what decides how code behaves: its instructions, and the constants and helpers that it reads.

    Lists, dicts and names that the code assigns to are left out, since caches and counters change as it runs.
    """
    if value is None or isinstance(value, str | bytes | int | float):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        for part in _parts(value, home):
            yield from _traits(part, home, seen | {id(value)})


def _parts(value: Any, home: str) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, functools.partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return _of_function(value) if value.__module__ == home else (value.__qualname__,)
    if getattr(value, "__module__", None) != home:
        return ()
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    attributes = {name: it for name, it in getattr(value, "__dict__", {}).items() if name != "__firstlineno__"}
    if inspect.isclass(value):
        return value.__bases__, *attributes.items()
    methods = [it for name, it in inspect.getmembers(type(value), inspect.isfunction) if not name.endswith("init__")]
    assigned = {name for method in methods for name in _names(method.__code__, "STORE_ATTR")}
    return type(value), *(item for item in attributes.items() if item[0] not in assigned)


def _of_function(function: Any) -> tuple[Any, ...]:
    code = function.__code__
    read = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            read[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    read |= {name: function.__globals__.get(name) for name in _names(code, "LOAD_GLOBAL")}
    assigned = set(_names(code, "STORE_GLOBAL", "STORE_DEREF"))
    defaults = function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())
    return code, defaults, *(it for name, it in read.items() if name not in assigned)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    yield from (it.argval for it in dis.get_instructions(code) if it.opname in operations)
    for inner in (it for it in code.co_consts if isinstance(it, CodeType)):
        yield from _names(inner, *operations)

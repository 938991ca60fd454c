"""Lets functions, classes and rows be passed from Python where a config would name them."""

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
    """A string that carries a Python object through a config, where it reads, compares and is saved as that string."""

    value: Any

    @classmethod
    def of(cls, value: Any, description: str) -> "InlineObject":
        inline = cls(description)
        inline.value = value
        return inline

    @classmethod
    def code(cls, function: Callable[..., Any]) -> "InlineObject":
        """Wraps a function or class, described as `module:name`.

        Code that cannot be imported has a fingerprint for its module, so that an edited cell resumes no older run.
        """
        inner = function.func if isinstance(function, functools.partial) else function
        module = getattr(inner, "__module__", "")
        name = getattr(inner, "__name__", type(inner).__name__)
        if module == "__main__" or getattr(sys.modules.get(module), name, None) is not function:
            traits = list(_traits(function, module, set()))
            digest = hashlib.sha256(repr(traits).encode())
            module = f"{PREFIX}{digest.hexdigest()[:8]}>"
        return cls.of(function, f"{module}:{name.strip('<>')}")


def _traits(value: Any, module: str, seen: set[int]) -> Iterator[Any]:
    """Yields what decides how code behaves: its instructions, and the constants and helpers that it reads.

    Lists, dicts and names that the code assigns to are left out, since caches and counters change as it runs.
    """
    if value is None or isinstance(value, str | bytes | int | float):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif id(value) not in seen:
        for part in _parts(value, module):
            yield from _traits(part, module, seen | {id(value)})


def _parts(value: Any, module: str) -> tuple[Any, ...]:
    """Returns the values that `value`'s behaviour depends on. Code from outside `module` is not looked into."""
    if isinstance(value, tuple):
        return value
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, functools.partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return _function_parts(value) if value.__module__ == module else (value.__qualname__,)
    if getattr(value, "__module__", None) != module:
        return ()
    if hasattr(value, "__wrapped__"):
        return (value.__wrapped__,)
    attributes = dict(getattr(value, "__dict__", {}))
    attributes.pop("__firstlineno__", None)
    if inspect.isclass(value):
        return value.__bases__, *attributes.items()
    members = inspect.getmembers(type(value), inspect.isfunction)
    methods = [method for name, method in members if not name.endswith("init__")]
    assigned = {name for method in methods for name in _names(method.__code__, "STORE_ATTR")}
    return type(value), *((name, attribute) for name, attribute in attributes.items() if name not in assigned)


def _function_parts(function: Any) -> tuple[Any, ...]:
    """Returns a function's code, its defaults, and the outer variables that it reads but never assigns."""
    code = function.__code__
    variables = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # It is not assigned yet.
            continue
    variables |= {name: function.__globals__.get(name) for name in _names(code, "LOAD_GLOBAL")}
    assigned = set(_names(code, "STORE_GLOBAL", "STORE_DEREF"))
    defaults = function.__defaults__, *sorted((function.__kwdefaults__ or {}).items())
    return code, defaults, *(value for name, value in variables.items() if name not in assigned)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """Yields the names that these bytecode operations act on, in `code` and in the code nested within it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in operations:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)

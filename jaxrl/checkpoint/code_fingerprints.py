"""Fingerprints a user's code: a short hash of its instructions and of the values that it reads.

It follows the code into the user's other files, but not into installed libraries. What the code itself alters as it
runs, such as a cache or a counter, is left out.
"""

import dis
import functools
import hashlib
import inspect
import itertools
import numbers
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from jaxrl.data.identity import as_json

# Only so that a reward that holds a whole corpus does not delay the start for long.
_MOST_VALUES = 2_000_000
_ATOMS = (type(None), str, bytes, numbers.Number, np.generic, os.PathLike)
_READS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD", "LOAD_FAST")
_ASSIGNS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")
_ALTERING = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "setdefault", "update"}
# What Python and pydantic add to a class. Pydantic's schemas hold addresses, which differ in every process.
_DERIVED = ("__firstlineno__", "__pydantic_", "__signature__")
_Named = Iterable[tuple[str, Any]]


def fingerprint_code(code: Any) -> str:
    home_module = getattr(code.func if isinstance(code, functools.partial) else code, "__module__", None)
    code_objects = [value for value in _reached(code, home_module, set()) if isinstance(value, CodeType)]
    outside_constructors = [block for block in code_objects if not block.co_name.endswith("init__")]
    altered = {name for block in outside_constructors for name in _altered_by(block)}
    digest = hashlib.sha256()
    for value in _reached(code, home_module, altered):
        digest.update(_own_content(value) + b"\0")
    return digest.hexdigest()[:8]


def _reached(code: Any, home_module: str | None, skipped: set[str]) -> Iterator[Any]:
    """Yields the code and all that it leads to, but for values that go by a `skipped` name."""
    waiting = [code]
    seen = dict[int, Any]()
    for _ in range(_MOST_VALUES):
        if not waiting:
            return
        value = waiting.pop()
        yield value
        # Whether two equal tuples are one object differs between a fresh compile and a cached one.
        if isinstance(value, _ATOMS) or (id(value) in seen and not isinstance(value, tuple | frozenset)):
            continue
        seen[id(value)] = value
        waiting += [part for name, part in _parts(value, home_module) if name not in skipped]


def _own_content(value: Any) -> bytes:
    """Returns the bytes to hash for a value itself, without the values that it refers to."""
    if isinstance(value, _ATOMS):
        return repr(value).encode()
    if isinstance(value, CodeType):
        return value.co_code
    if isinstance(value, np.ndarray):
        return as_json(value)
    return (value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__).encode()


def _parts(value: Any, home_module: str | None) -> _Named:
    """Returns the values that `value` refers to, each with its name or with an empty one."""
    if isinstance(value, list | tuple):
        return _unnamed(value)
    if isinstance(value, set | frozenset):
        return _unnamed(sorted(map(as_json, value)))
    if isinstance(value, dict):
        return _unnamed(sorted(value.items(), key=lambda item: as_json(item[0])))
    if isinstance(value, re.Pattern):
        return _unnamed([value.pattern, value.flags])
    if isinstance(value, CodeType):
        return _unnamed([value.co_names, value.co_consts])
    if isinstance(value, functools.partial):
        return [*_unnamed([value.func, value.args]), *sorted(value.keywords.items())]
    if inspect.ismethod(value):
        return _unnamed([value.__func__, value.__self__])
    if isinstance(value, property):
        return _unnamed([value.fget])
    attributes = getattr(value, "__dict__", None)
    attributes = dict(attributes) if isinstance(attributes, Mapping) and not inspect.ismodule(value) else {}
    wrapped = _unnamed([value.__wrapped__] if isinstance(value, staticmethod | classmethod) else [])
    wrapped += [item for item in attributes.items() if item[0] == "__wrapped__"]
    if inspect.isfunction(value):
        return [*wrapped, *_read_by(value, home_module)] if _is_users(value.__globals__, home_module) else wrapped
    kind = value if inspect.isclass(value) else type(value)
    if not _is_users(getattr(sys.modules.get(kind.__module__), "__dict__", {}), home_module):
        return wrapped
    own_attributes = [(name, attribute) for name, attribute in attributes.items() if not name.startswith(_DERIVED)]
    return [("", kind.__bases__ if value is kind else kind), *own_attributes]


def _read_by(function: Any, home_module: str | None) -> _Named:
    """Returns a function's code, with the globals, closure, module attributes and defaults that it reads."""
    code = function.__code__
    names = list(dict.fromkeys(name for block in _with_inner(code) for name in block.co_names))
    closure = inspect.getclosurevars(function).nonlocals if _has_whole_closure(function) else {}
    read = {name: function.__globals__[name] for name in names if name in function.__globals__} | dict(closure)
    modules = [
        vars(value) for value in read.values() if isinstance(value, ModuleType) and _is_users(vars(value), home_module)
    ]
    module_attributes = [(name, module[name]) for module in modules for name in names if name in module]
    parameters = code.co_varnames[: code.co_argcount]
    defaults = zip(reversed(parameters), reversed(function.__defaults__ or ()), strict=False)
    return [("", code), *read.items(), *module_attributes, *defaults, *(function.__kwdefaults__ or {}).items()]


def _has_whole_closure(function: Any) -> bool:
    try:
        [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # One of them is not assigned yet.
        return False
    return True


def _is_users(module_globals: Mapping[str, Any], home_module: str | None) -> bool:
    """Whether the module with these globals is the user's. The code's own module counts, wherever it is installed."""
    name = str(module_globals.get("__name__"))
    file = module_globals.get("__file__")
    if name in (home_module, "__main__"):
        return True
    is_library = not file or file.startswith(sysconfig.get_path("stdlib")) or "-packages" in file
    return not is_library and name.partition(".")[0] != "jaxrl"


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _altered_by(code: CodeType) -> Iterator[str]:
    """Yields each `name` in `name = ...`, `name[key] = ...`, `name.append(...)` and the like."""

    def start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
        return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)

    instructions = list(dis.get_instructions(code))
    for instruction in instructions:
        # A variable of this very function may be assigned here, and read by an inner one.
        if instruction.opname in _ASSIGNS and instruction.argval not in code.co_cellvars:
            yield instruction.argval
    subscript_targets = {
        start(instruction) for instruction in instructions if instruction.opname in ("STORE_SUBSCR", "DELETE_SUBSCR")
    }
    for instruction, following in itertools.pairwise(instructions):
        if not instruction.opname.startswith(_READS):
            continue
        if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            is_altered = following.argval in _ALTERING
        else:
            is_altered = start(instruction) in subscript_targets
        if is_altered:
            yield instruction.argval[0] if isinstance(instruction.argval, tuple) else instruction.argval


def _unnamed(values: Iterable[Any]) -> list[tuple[str, Any]]:
    return [("", value) for value in values]

"""Records the public names, signatures, config keys and flags in interface.json: `make docs`.

Each entry has a list of facts that users may rely on. A change is compatible if every fact still holds, and if nothing
that existed gains a required part.
"""

import argparse
import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jaxrl
from jaxrl.__main__ import COMMANDS, make_parser
from tests.manual import reference

FILE = Path(__file__).with_suffix(".json")
REQUIRED = "required"
Interface = dict[str, list[str]]
_Entries = Iterator[tuple[str, list[str]]]


def current() -> Interface:
    parsers = {f"jaxrl {name}": importlib.import_module(f"jaxrl.{name}").make_parser() for name in COMMANDS}
    flags = [entry for item in ({"jaxrl": make_parser()} | parsers).items() for entry in of_parser(*item)]
    return dict(sorted([*of_object("jaxrl", jaxrl), *_of_config(), *flags]))


def breaks(recorded: Interface, now: Interface) -> list[str]:
    found = [f"{name} is gone" for name in recorded if name not in now]
    for name, facts in now.items():
        before = recorded.get(name, [])
        found += [f"{name} has lost: {fact}" for fact in before if fact not in facts and fact != REQUIRED]
        if REQUIRED in facts and REQUIRED not in before and name.partition(": ")[0] in recorded:
            found.append(f"{name} has become required")
    return found


def of_object(name: str, it: Any) -> _Entries:
    if inspect.ismodule(it):
        for member in it.__all__:
            yield from of_object(f"{name}.{member}", getattr(it, member))
    elif inspect.isclass(it):
        yield from _of_class(name, it)
    else:
        yield name, ["callable"] * callable(it)
        yield from _of_signature(name, it) if callable(it) else ()


def _of_class(name: str, kind: type) -> _Entries:
    """Leaves out what libraries bring, which differs between their versions."""
    package = kind.__module__.partition(".")[0]
    own = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == package]
    yield name, ["callable", *(f"is a {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, BaseException))]
    if hasattr(kind, "model_fields"):  # Its arguments are config keys.
        return
    if any({"__init__", "__new__"} & vars(base).keys() for base in own):
        yield from _of_signature(name, kind)
    for member in {member for base in own for member in (*vars(base), *inspect.get_annotations(base))}:
        if member == "__call__" or not member.startswith("_"):
            value = getattr(kind, member, None)
            yield from of_object(f"{name}.{member}", value if inspect.isroutine(value) else None)


def _of_signature(name: str, function: Any) -> _Entries:
    parameters = [
        it for it in inspect.signature(function).parameters.values() if it.name != "self" and it.name[0] != "_"
    ]
    for place, it in enumerate(parameters):
        if it.kind in (it.VAR_POSITIONAL, it.VAR_KEYWORD):
            yield f"{name}: {'*' if it.kind == it.VAR_POSITIONAL else '**'}", []
            continue
        if it.name.startswith("_"):
            continue
        facts = [REQUIRED if it.default is it.empty else _default(it.default)]
        facts += [f"place {place}"] * (it.kind != it.KEYWORD_ONLY) + ["by name"] * (it.kind != it.POSITIONAL_ONLY)
        yield f"{name}: {it.name}", facts


def _of_config() -> _Entries:
    for _, prefix, kind in reference.sections():
        yield f"config {prefix}", []
        for key, schema in reference.schemas(kind).items():
            field = kind.model_fields[key]
            default = REQUIRED if field.is_required() else _default(field.get_default(call_default_factory=True))
            # Bounds are left out, so that one can be widened.
            values = [re.sub(r" [≥>≤<].*|`", "", value) for value in reference.takes(schema).split(", ")]
            yield f"config {prefix}: {key}", [default, *(f"takes {value}" for value in values)]


def of_parser(name: str, parser: argparse.ArgumentParser) -> _Entries:
    yield f"command {name}", []
    positional = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        # Whether argparse calls a list of any length required depends on Python's version.
        is_list = action.nargs == "*"
        facts = ["any number" if is_list else REQUIRED if action.required else _default(action.default)]
        facts += ["switch" if action.nargs == 0 else "has a value", *(f"takes {it}" for it in action.choices or ())]
        for spelling in action.option_strings or [f"argument {positional.index(action)}"]:
            yield f"command {name}: {spelling}", facts


def _default(value: Any) -> str:
    text = repr(value)
    return "has a default" if value == argparse.SUPPRESS or " at 0x" in text else f"default {text}"


def recorded() -> Interface:
    return json.loads(FILE.read_text())


def explain(found: list[str]) -> str:
    advice = "If that is meant, run `python -m tests.manual.interface --break`, and say so in the commit."
    return "\n".join(["These changes break users' code, configs or commands:", *found, advice])


if __name__ == "__main__":
    interface = current()
    if sys.argv[1:] != ["--break"] and (found := breaks(recorded(), interface)):
        sys.exit(explain(found))
    lines = (f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in interface.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")

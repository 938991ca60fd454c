"""Runs a data set's asserts, in a sandbox of their own. The names that they test stand for those in the program's."""

import builtins
import functools
from collections.abc import Callable, Iterator

from values import Channel, decode, encode


def check(execute: Callable[[str], dict]) -> None:
    """Runs the tests, and reports progress. Any exception ends the process, which fails the program."""
    channel = Channel()
    preamble, tested_names, tests = channel.receive()
    program = _Program(channel)
    if any("random" in source for source in (preamble, *tests)):
        __import__("random").seed(0)
    names = execute(preamble)
    names.update({name: program.ask("name", name) for name in tested_names})
    for test in tests:
        channel.send("next test")
        execute(test)
    channel.send("passed")


class _Program:
    def __init__(self, channel: Channel):
        self._channel = channel
        self._find = functools.cache(functools.partial(_Remote, self))

    def ask(self, operation: str, *arguments: object) -> object:
        self._channel.send(operation, encode(arguments, _Remote.number_of))
        outcome, content = self._channel.receive()
        if outcome == "returned":
            return decode(content, self._find)
        kind = getattr(builtins, content, None)
        # StopIteration would quietly end a loop of checks.
        is_safe = isinstance(kind, type) and issubclass(kind, Exception) and kind is not StopIteration
        raise kind if is_safe else RuntimeError  # type: ignore[misc]


class _Remote:
    """An object in the program's process. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, program: _Program, number: int):
        vars(self).update(_ask=program.ask, _number=number)

    @staticmethod
    def number_of(value: object) -> int:
        if not isinstance(value, _Remote):
            raise TypeError(f"{value!r} cannot be sent to the program.")
        return vars(value)["_number"]

    def __call__(self, *arguments: object, **keywords: object) -> object:
        result, changed = self._ask("call", self, arguments, keywords)
        # A function may do its work in place.
        for argument, new in zip(arguments, changed, strict=True):
            if isinstance(argument, list | dict | set) and argument != new:
                argument.clear()
                if isinstance(argument, list):
                    argument.extend(new)
                else:
                    argument.update(new)
        return result

    def __getattr__(self, name: str) -> Callable:
        if name.startswith("__"):  # A library that probes for such a hook would let the program decide a comparison.
            raise AttributeError(name)
        return vars(self)["_ask"]("getattr", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        self._ask("setattr", self, name, value)

    def __iter__(self) -> Iterator[object]:
        return iter(self._ask("list", self))

    def __len__(self) -> int:
        return self._ask("len", self)

    def __bool__(self) -> bool:
        return self._ask("bool", self)

    def __str__(self) -> str:
        return self._ask("str", self)

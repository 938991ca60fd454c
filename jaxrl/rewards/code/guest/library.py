"""Serves the model's program as a library: it answers calls, and never learns what they should return."""

from collections.abc import Callable

from values import Channel, decode, encode


def serve(execute: Callable[[str], dict]) -> None:
    channel = Channel()
    objects = dict[int, object]()
    names = execute("")

    def refer(value: object) -> int:
        objects[id(value)] = value
        return id(value)

    def load(sources: list[str]) -> None:
        for source in sources:
            execute(source)

    def solve(name: str, arguments: list) -> object:
        # LeetCode's problems ask for a method of `Solution`.
        is_method = hasattr(names.get("Solution"), name)
        function = getattr(names["Solution"](), name) if is_method else names[name]
        return function(*arguments)

    def call(function: Callable, arguments: tuple, keywords: dict) -> tuple[object, tuple]:
        return function(*arguments, **keywords), arguments

    operations: dict[str, Callable] = {"load": load, "solve": solve, "call": call, "name": names.__getitem__}
    operations |= {builtin.__name__: builtin for builtin in (getattr, setattr, list, len, bool, str)}
    while True:
        operation, encoded = channel.receive()
        try:
            result = operations[operation](*decode(encoded, objects.__getitem__))
        except Exception as error:  # noqa: BLE001  A test may expect it.
            builtin_base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            channel.send("raised", builtin_base.__name__)
        else:
            channel.send("returned", encode(result, refer))

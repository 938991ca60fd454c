"""Sends Python values as JSON, between processes that do not trust each other.

Only built-in types arrive, so whatever is compared has Python's own equality. Any other object stays where it is,
and travels as a number.
"""

import collections
import json
import os
import sys
from collections.abc import Callable

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_LARGEST_PLAIN = 2**63


def encode(value: object, refer: Callable[[object], int]) -> object:
    """Returns a value as JSON data. A subclass travels as its base. `refer` numbers an object that cannot travel."""
    if isinstance(value, int) and not -_LARGEST_PLAIN < value < _LARGEST_PLAIN:
        return ["int", hex(value)]  # Python refuses to read very long numbers in base ten.
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [[encode(key, refer), encode(item, refer)] for key, item in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [encode(item, refer) for item in value]]  # type: ignore[attr-defined]
    if isinstance(value, bytes | bytearray):
        return ["bytes", value.hex()]
    if isinstance(value, complex):
        return ["complex", [value.real, value.imag]]
    kind_name = type(value).__module__, type(value).__name__
    if kind_name in (("decimal", "Decimal"), ("fractions", "Fraction")):
        return [kind_name[1], str(value)]
    if kind_name[0] == "numpy" and hasattr(value, "tolist"):
        return encode(value.tolist(), refer)
    return ["object", refer(value)]


def decode(encoded: object, find: Callable[[int], object]) -> object:
    """Reverses `encode`. `find` gives what stands for a numbered object."""
    match encoded:
        case None | int() | float() | str():
            return encoded
        case [str(name), list(items)] if name in _CONTAINERS:
            return _CONTAINERS[name]([decode(item, find) for item in items])
        case ["dict", list(pairs)]:
            return {decode(key, find): decode(item, find) for key, item in pairs}
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["bytes", str(digits)]:
            return bytes.fromhex(digits)
        case ["complex", [float(real), float(imaginary)]]:
            return complex(real, imaginary)
        case ["Decimal", str(digits)]:
            return __import__("decimal").Decimal(digits)
        case ["Fraction", str(digits)] if "e" not in digits.lower():
            return __import__("fractions").Fraction(digits)
        case ["object", int(number)]:
            return find(number)
    raise ValueError("It is no encoded value.")


class Channel:
    """Takes over this process's input and output, so that what the code in it reads and prints goes nowhere."""

    def __init__(self) -> None:
        self._incoming = os.fdopen(os.dup(0))
        self._outgoing = os.fdopen(os.dup(1), "w")
        nowhere = os.open(os.devnull, os.O_RDWR)
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)

    def send(self, *message: object) -> None:
        print(json.dumps(message), file=self._outgoing, flush=True)

    def receive(self) -> list:
        line = self._incoming.readline()
        if not line:
            sys.exit(1)
        return json.loads(line)

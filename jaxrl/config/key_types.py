"""The types that a config key takes, by which `1.10` is text for one key and a number for another."""

import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

from jaxrl.config.sections import Config
from jaxrl.data.config import Source
from jaxrl.rewards.config import RewardConfig
from jaxrl.settings import BaseConfig

# A bare text stands for these, as their path or name.
_NAMED_BY_TEXT = (Source, RewardConfig)


def types_of(key: Sequence[str]) -> list[Any]:
    """Returns the alternatives for a key, given in parts. An unknown key has none."""
    found: list[Any] = [Config]
    for part in key:
        found = [it for outer in found for it in _alternatives(_inner(outer, part))]
    return found


def takes_text(key: Sequence[str]) -> bool:
    """Whether a single value for this key can only be text."""
    singles = [it for kind in types_of(key) for it in (_alternatives(_item(kind)) or [kind])]
    return bool(singles) and all(it is str or it in _NAMED_BY_TEXT for it in singles)


def takes_only_text(key: Sequence[str]) -> bool:
    """Whether it takes neither a list nor a mapping either."""
    return types_of(key) == [str]


def _inner(outer: Any, part: str) -> Any:
    if typing.get_origin(outer) is dict:
        return typing.get_args(outer)[1]
    if typing.get_origin(outer) is None and isinstance(outer, type) and issubclass(outer, BaseConfig):
        return outer.model_fields[part].annotation if part in outer.model_fields else None
    return _item(outer) if part.isdecimal() else None


def _item(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else None


def _alternatives(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [it for argument in arguments for it in _alternatives(argument)]
    return [] if annotation in (None, types.NoneType) else [annotation]

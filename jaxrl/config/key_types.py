"""Looks up the types that a config key takes, which decide whether `1.10` is text or a number."""

import types
import typing
from collections.abc import Sequence
from typing import Annotated, Any

from jaxrl.config.sections import Config
from jaxrl.data.config import Source
from jaxrl.rewards.config import RewardConfig
from jaxrl.settings import BaseConfig

# A bare string can stand for these, as their path or name.
_NAMED_BY_TEXT = (Source, RewardConfig)


def types_of(key: Sequence[str]) -> list[Any]:
    """Returns the types that a key may have. The key is split at its dots, and an unknown one has no types."""
    key_types: list[Any] = [Config]
    for part in key:
        key_types = [inner for outer in key_types for inner in _alternatives(_inner(outer, part))]
    return key_types


def takes_text(key: Sequence[str]) -> bool:
    """Returns whether a single value for this key can only be text."""
    single_types = []
    for kind in types_of(key):
        single_types += _alternatives(_item(kind)) or [kind]
    return bool(single_types) and all(kind is str or kind in _NAMED_BY_TEXT for kind in single_types)


def takes_only_text(key: Sequence[str]) -> bool:
    """Returns whether this key takes text and nothing else, not even a list or a mapping."""
    return types_of(key) == [str]


def _inner(outer: Any, part: str) -> Any:
    """Returns the annotation of the entry `part` in a mapping, a section or a list; None if there is none."""
    if typing.get_origin(outer) is dict:
        return typing.get_args(outer)[1]
    if typing.get_origin(outer) is None and isinstance(outer, type) and issubclass(outer, BaseConfig):
        return outer.model_fields[part].annotation if part in outer.model_fields else None
    return _item(outer) if part.isdecimal() else None


def _item(kind: Any) -> Any:
    return typing.get_args(kind)[0] if typing.get_origin(kind) is tuple else None


def _alternatives(annotation: Any) -> list[Any]:
    """Returns the members of a union, without None."""
    origin = typing.get_origin(annotation)
    arguments = typing.get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [member for argument in arguments for member in _alternatives(argument)]
    return [] if annotation in (None, types.NoneType) else [annotation]

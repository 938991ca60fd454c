"""Stores a row's columns sparsely, so that those which only other rows have take no memory."""

from collections.abc import Iterator, Mapping
from typing import Any


class Columns(Mapping[str, Any]):
    """A mapping of a row's `own` columns, with None for each of the `shared` names that it has no value for."""

    def __init__(self, own: dict[str, Any], shared: dict[str, None]):
        self.own = own
        self._shared = shared

    def __getitem__(self, name: str) -> Any:
        return self.own[name] if name in self.own else self._shared[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return self._shared | self.own | other

    def __repr__(self) -> str:
        return repr(dict(self))

    @property
    def _names(self) -> dict[str, Any]:
        return self._shared if self.own.keys() <= self._shared.keys() else self._shared | self.own

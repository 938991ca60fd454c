"""Says what a key of TRL's or verl's is called here. It reads the migration guide, so the two cannot disagree."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxrl.config.shipped import ROOT

_GUIDE = "docs/migrating.md"
_PEERS = ("TRL", "verl")
_SAME_NAME = "the same, under "
_CODE = re.compile(r"`([^`]+)`")
_LINK = re.compile(r"\[([^]]+)\]\([^)]+\)")


class PeerKey(NamedTuple):
    peer: str
    name: str
    ours: list[str]
    """Empty if jaxrl has no such setting."""
    note: str

    @property
    def hint(self) -> str:
        way_out = f"Did you mean {' or '.join(self.ours)}?" if self.ours else "jaxrl has no such setting."
        return " ".join(filter(None, [f"{self.peer} has {self.name}.", way_out, self.note, f"See {_GUIDE}."]))


def find_peer_key(key: str, value: Any = None) -> PeerKey | None:
    """Looks up a dotted key or, first, those in the mapping that it is set to. Hydra's `+` may come before it."""
    known = peer_keys()
    return next((known[name] for name in _with_inner_keys(key.lstrip("+"), value) if name in known), None)


@functools.cache
def peer_keys() -> dict[str, PeerKey]:
    sections = re.split(r"^## ", (ROOT / _GUIDE).read_text(encoding="utf-8"), flags=re.MULTILINE)
    keys: dict[str, PeerKey] = {}
    for section in sections:
        peer, *lines = section.splitlines()
        for line in lines:
            if peer in _PEERS and line.startswith("| `"):
                keys |= {key.name: key for key in _read_row(peer, line)}
    return keys


def _read_row(peer: str, line: str) -> Iterator[PeerKey]:
    """Reads a row of fields, keys and a note. As many keys as fields stand for them one by one."""
    fields_cell, keys_cell, note_cell = (cell.strip() for cell in line.strip("|").split("|"))
    fields = _CODE.findall(fields_cell)
    keys = _CODE.findall(keys_cell)
    if keys_cell.startswith(_SAME_NAME):
        keys = [f"{keys[0]}.{field.rpartition('.')[2]}" for field in fields]
    note = _LINK.sub(r"\1", note_cell).replace("`", "")
    for index, field in enumerate(fields):
        yield PeerKey(peer, field, [keys[index]] if len(keys) == len(fields) else keys, note)


def _with_inner_keys(key: str, value: Any) -> Iterator[str]:
    for name, inner in value.items() if isinstance(value, dict) else ():
        yield from _with_inner_keys(f"{key}.{name}", inner)
    yield key

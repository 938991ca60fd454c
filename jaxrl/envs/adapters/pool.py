"""Lends out environments that are made once and reset often, as TRL's are.

Rewards may read an environment after its episode, so it goes back to its pool only when nothing refers to its lease.
"""

import collections
import uuid
import weakref
from typing import Any

from jaxrl.sharding import multihost

_leases = weakref.WeakValueDictionary[str, "Lease"]()


class Lease:
    """One episode's hold on an environment. Its `id` can travel as JSON, and leads back to it on the same host."""

    def __init__(self, idle: collections.deque[Any]):
        self.id = f"{multihost.index()}:{uuid.uuid4().hex}"
        self.environment: Any = None
        self._idle = idle
        self._give_back: weakref.finalize | None = None
        _leases[self.id] = self

    def hold(self, environment: Any) -> None:
        self.environment = environment
        self._give_back = weakref.finalize(self, self._idle.append, environment)

    def discard(self) -> None:
        """Keeps the environment out of the pool, since its state is unknown."""
        if self._give_back:
            self._give_back.detach()


def find_lease(lease_id: str | None) -> Lease | None:
    return _leases.get(lease_id) if lease_id else None


def is_from_this_host(lease_id: str) -> bool:
    return int(lease_id.partition(":")[0]) % multihost.count() == multihost.index()

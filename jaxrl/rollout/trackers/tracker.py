"""Defines what the engine asks of a tracker, and the turn that a tracker follows on the device."""

import abc
import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxrl.data.turns import Turn
from jaxrl.rollout.requests import Request
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.prefill import PrefillPacks
from jaxrl.sharding.multihost import fetch, place

# A shard, and a row of its `Sequences`.
Location = tuple[int, int]


class RequestTracker(abc.ABC):
    """The queue of requests. A subclass says where each runs, and when it is done."""

    def __init__(self, sizes: EngineSizes, stops: StopCriteria):
        self._sizes = sizes
        self._stops = stops
        self._waiting = collections.deque[Request]()
        self.updated: list[Request] = []
        """The requests that have something new to show. The engine empties it."""

    def submit(self, request: Request) -> None:
        self._waiting.append(request)

    @property
    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Whether no request waits or runs."""

    @property
    @abc.abstractmethod
    def can_admit(self) -> bool:
        """Whether a prefill is due."""

    @abc.abstractmethod
    def admit(self) -> PrefillPacks:
        """Returns the next prompts to prefill."""

    @abc.abstractmethod
    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Collects the turns that have ended, and begins those that can."""

    def suspend(self, episodes: Sequences) -> None:  # noqa: B027
        """Records in each running episode how far it has come."""


@dataclasses.dataclass(eq=False)
class RunningTurn:
    """A turn that is being sampled in a row of `Sequences`."""

    location: Location
    context: Sequence[int]
    stops: StopCriteria
    searched: int
    """How many of its tokens need no further search for a stop."""
    earlier: Turn | None = None
    """What other weights had sampled of it."""
    end: int | None = None
    """The length at which the host ended it."""

    def search(self, ids: Sequence[int]) -> None:
        """Sets `end` if one of the new tokens completes a stop. The device may have sampled past it."""
        if self.end is None and len(ids) > self.searched:
            self.end = self.stops.find(ids, self.searched)
            self.searched = len(ids)

    def resume(self, partial: Turn, host: Any) -> None:
        """Writes tokens that other weights sampled into `host`, the host's copy of `Sequences`."""
        length = len(partial.ids)
        host.tokens[self.location][:length] = partial.ids
        host.log_probs[self.location][:length] = partial.log_probs
        host.entropy[self.location][:length] = partial.entropy
        host.drafts[self.location] = partial.draft_counts
        host.length[self.location] = length
        host.live[self.location] = True
        self.searched = max(self.searched, length)
        self.earlier = partial

    def read(self, host: Any, policy_version: int) -> Turn:
        """Returns the turn so far, from the host's copy of `Sequences`."""
        length = self.end or host.length[self.location]

        def of_turn(per_token: np.ndarray) -> np.ndarray:
            return per_token[self.location][:length].copy()

        ids = of_turn(host.tokens).tolist()
        policy_versions = np.full(length, policy_version, np.int32)
        if self.earlier:
            policy_versions[: len(self.earlier.ids)] = self.earlier.policy_versions
        return Turn(
            self.context,
            ids,
            log_probs=of_turn(host.log_probs),
            entropy=of_turn(host.entropy),
            is_cut=self.end is None and ids[-1] not in self.stops.ids,
            choices=jax.tree.map(of_turn, host.choices),
            policy_versions=policy_versions,
            draft_counts=tuple(host.drafts[self.location].tolist()),
        )


RESUMED_FIELDS = "tokens", "log_probs", "entropy", "drafts", "length", "live"


def host_copy(episodes: Sequences, names: Iterable[str]) -> Any:
    """Returns `episodes` with these fields as arrays on the host, which may be written to."""
    return episodes.replace(**{name: jax.tree.map(fetch, getattr(episodes, name)) for name in names})


def written_back(episodes: Sequences, host: Sequences, names: Iterable[str]) -> Sequences:
    """Returns `episodes` with these fields taken from the host's copy."""

    def to_devices(new: np.ndarray, old: jax.Array) -> jax.Array:
        return place(new, old.sharding)

    fields = {name: jax.tree.map(to_devices, getattr(host, name), getattr(episodes, name)) for name in names}
    return episodes.replace(**fields)

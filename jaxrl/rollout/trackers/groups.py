"""Admits groups of episodes, each to an entry of the prompt pool of its own."""

import abc
import collections
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxrl.data.packing import shared_prefix
from jaxrl.data.turns import Turn
from jaxrl.rollout.requests import Episode, Request
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.prefill import PrefillPacks
from jaxrl.rollout.trackers.tracker import Location, RequestTracker, RunningTurn, host_copy, written_back
from jaxrl.sharding.multihost import fetch


class GroupTracker(RequestTracker):
    """Admits requests in the order of their arrival, as entries come free."""

    def __init__(self, sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int = 0, policy_version: int = 0):
        super().__init__(sizes, stops)
        self._min_new_tokens = min_new_tokens
        self._policy_version = policy_version
        self._shared_prefix: list[int] | None = None
        self._arrivals = 0
        self._admitted: dict[tuple[int, int], Request] = {}
        """By shard and entry."""
        self._running: dict[Episode, RunningTurn] = {}

    def submit(self, request: Request) -> None:
        super().submit(request)
        self._shared_prefix = None

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._admitted

    @property
    def can_admit(self) -> bool:
        """Whether requests wait, and enough entries are free to make a prefill worth its call."""
        if not self._waiting:
            return False
        sizes = self._sizes
        waiting_per_shard = -(-len(self._waiting) // sizes.shards)
        worth_a_call = min(sizes.prefill_tokens // sizes.prompt_width, waiting_per_shard)
        return max(map(len, self._free_entries())) >= worth_a_call

    def admit(self) -> PrefillPacks:
        if self._shared_prefix is None:
            self._shared_prefix = shared_prefix(list(map(self._to_prefill, self._waiting)))
        packs = PrefillPacks(self._sizes, self._shared_prefix)
        free_entries = self._free_entries()
        # The shards take turns, so that they fill evenly.
        for _, shard in np.ndindex(self._sizes.prefill_prompts, self._sizes.shards):
            if self._waiting and free_entries[shard] and packs.has_room(shard, self._to_prefill(self._waiting[0])):
                request = self._waiting.popleft()
                entry = free_entries[shard].popleft()
                packs.add(shard, entry, self._to_prefill(request), request, self._arrivals)
                self._arrivals += 1
                self._admitted[shard, entry] = request
        return packs

    def suspend(self, episodes: Sequences) -> None:
        host = host_copy(episodes, ["live", "length"])
        begun = [episode for episode, running in self._running.items() if host.length[running.location]]
        for episode, turn in self._read_turns(episodes, begun).items():
            if host.live[self._running[episode].location]:
                episode.partial = turn
            else:
                self._end_turn(episode, turn)

    def _to_prefill(self, request: Request) -> Sequence[int]:
        return request.prompt_ids

    @abc.abstractmethod
    def _read_turns(self, episodes: Sequences, wanted: list[Episode]) -> dict[Episode, Turn]:
        """Returns the running turns of these episodes, as far as they have come."""

    def _with_support(self, episodes: Sequences, turns: dict[Episode, Turn]) -> dict[Episode, Turn]:
        """Adds to running turns what mask replay has recorded of them, if it is on."""
        if episodes.support is None:
            return turns
        group_size = self._sizes.group_size

        @functools.cache
        def of_entry(entry: int) -> list[np.ndarray]:
            return [fetch_entry(record, entry, group_size) for record in episodes.support]

        def with_support(running: RunningTurn, turn: Turn) -> Turn:
            shard, row = running.location
            entry, member = divmod(row, group_size)
            ids, log_mass = (np.array(record[shard, member, : len(turn.ids)]) for record in of_entry(entry))
            if earlier := running.earlier:
                ids[: len(earlier.ids)] = earlier.support_ids
                log_mass[: len(earlier.ids)] = earlier.support_log_mass
            return turn._replace(support_ids=ids, support_log_mass=log_mass)

        return {episode: with_support(self._running[episode], turn) for episode, turn in turns.items()}

    def _end_turn(self, episode: Episode, turn: Turn) -> None:
        del self._running[episode]
        episode.add(turn)

    def _free_entries(self) -> list[collections.deque[int]]:
        entries = range(self._sizes.prompts)
        return [
            collections.deque(entry for entry in entries if (shard, entry) not in self._admitted)
            for shard in range(self._sizes.shards)
        ]

    def _between_turns(self) -> Iterator[tuple[Episode, Request, Location]]:
        """Yields the admitted episodes that neither run nor are over."""
        for (shard, entry), request in sorted(self._admitted.items()):
            for row, episode in enumerate(request.episodes, entry * self._sizes.group_size):
                if not episode.is_over and episode not in self._running:
                    yield episode, request, (shard, row)

    def _release_finished(self) -> None:
        for place, request in list(self._admitted.items()):
            if request.is_done:
                del self._admitted[place]
                self.updated.append(request)

    def _end_at_host_stops(self, episodes: Sequences) -> Sequences:
        """Ends the turns that have met a stop string, or a stop id that the device does not know."""
        watched = [turn for turn in self._running.values() if turn.stops is not self._stops or turn.stops.strings]
        if not watched:
            return episodes
        host = host_copy(episodes, ["live", "length", "tokens"])
        for turn in watched:
            length = host.length[turn.location]
            if turn.end is None and length > turn.searched:
                turn.search(host.tokens[turn.location][:length].tolist())
                host.live[turn.location] &= turn.end is None
        return written_back(episodes, host, ["live"])


def fetch_entry(record: jax.Array, entry: int, group_size: int) -> np.ndarray:
    """Fetches one entry's rows of a record, on every shard. The whole record can run to gigabytes."""
    return fetch(jax.lax.dynamic_slice_in_dim(record, entry * group_size, group_size, axis=1))

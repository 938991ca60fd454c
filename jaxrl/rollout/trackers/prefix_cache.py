"""Tracks requests that come one by one, each with settings of its own, and runs each where most of it is cached.

An entry of the prompt pool holds the start of some earlier prompt, and any of its rows reads as much of that as its own
prompt starts with. A row keeps its pages for a while after its request is done, for one that extends it.
"""

import collections
import dataclasses
from typing import Any

import jax
import numpy as np

from jaxrl.data.turns import Turn, common_length
from jaxrl.data.vision.media_tokens import MultimodalIds, before_media, opening_of
from jaxrl.rollout.requests import Request
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.context import CONTEXT_FIELDS, entry_length, readable_tokens, reusable_tokens, write_context
from jaxrl.rollout.trackers.prefill import PrefillPacks
from jaxrl.rollout.trackers.tracker import Location, RequestTracker, RunningTurn, host_copy, written_back

# Attention reads the whole pool at every step, so in the end keeping pages costs more than computing them again.
_IDLE_STEPS = 128
_REQUEST_FIELDS = *CONTEXT_FIELDS, "episode_id", "key", "shift", "sampling", "top_count"


@dataclasses.dataclass(eq=False)
class _Placement:
    request: Request
    running: RunningTurn
    prompt_length: int
    """How many tokens it reads from its entry."""


class PrefixCacheTracker(RequestTracker):
    """Each request has one episode of one turn, which is reported as it grows. Any thread may submit."""

    def __init__(self, sizes: EngineSizes, stops: StopCriteria):
        super().__init__(sizes, stops)
        self._entry_ids = {entry: np.empty(0, int) for entry in np.ndindex(sizes.shards, sizes.prompts)}
        """By shard and entry, the ids that other requests may share."""
        self._entry_lengths = dict.fromkeys(self._entry_ids, 0)
        self._entry_salts = np.full((sizes.shards, sizes.prompts), "", object)
        self._row_salts = np.full((sizes.shards, sizes.prompts * sizes.group_size), "", object)
        self._last_used = np.full((sizes.shards, sizes.prompts * sizes.group_size), -1)
        """For each row, by the clock of `_calls`."""
        self._calls = 0
        self._arrivals = 0
        self._to_prefill = collections.deque[_Placement]()
        self._to_start: dict[Location, _Placement] = {}
        self._running: dict[Location, _Placement] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._to_start or self._running)

    @property
    def can_admit(self) -> bool:
        return bool(self._to_prefill)

    def admit(self) -> PrefillPacks:
        packs = PrefillPacks(self._sizes)
        while self._to_prefill:
            placement = self._to_prefill[0]
            shard, entry = self._entry_of(placement.running.location)
            prompt = opening_of(placement.request.prompt_ids, placement.prompt_length)
            if not packs.has_room(shard, prompt):
                break
            packs.add(shard, entry, prompt, placement.request, arrival=0)
            self._to_prefill.popleft()
        return packs

    def process_outputs(self, episodes: Sequences) -> Sequences:
        self._calls += 1
        changed = ["live", "cached"]
        host = host_copy(episodes, [*changed, "length", "recent"])
        for placement in list(self._running.values()):
            self._collect(placement, host)
        is_stale = (self._calls - self._last_used) * self._sizes.steps_per_call > _IDLE_STEPS
        host.cached[is_stale] = 0

        if self._to_start or (self._waiting and len(self._running) < host.live.size):
            changed = list(_REQUEST_FIELDS)
            host = host_copy(host, changed)
            self._place_waiting(host)
            # Prefill clears an entry's rows, so it has to come first.
            if not self._to_prefill:
                for location in list(self._to_start):
                    self._start(self._to_start.pop(location), host)
        return written_back(episodes, host, changed)

    def _collect(self, placement: _Placement, host: Any) -> None:
        """Adds a row's new tokens to its episode, and frees the row if it has ended."""
        request = placement.request
        running = placement.running
        location = running.location
        (episode,) = request.episodes
        turn = episode.partial
        assert turn
        recent = {name: values[location] for name, values in host.recent.items()}
        known = len(turn.ids)
        places = np.arange(known, host.length[location]) % len(recent["ids"])
        running.search(turn.ids + recent["ids"][places].tolist())
        places = places[: running.end - known] if running.end else places
        turn.ids.extend(recent["ids"][places].tolist())
        turn.log_probs.extend(recent["log_probs"][places].tolist())
        top_ids = recent["top_ids"][places, : request.top_log_probs].tolist()
        top_log_probs = recent["top_log_probs"][places, : request.top_log_probs].tolist()
        turn.choices.extend(dict(zip(*top, strict=True)) for top in zip(top_ids, top_log_probs, strict=True))
        self._last_used[location] = self._calls

        if running.end or request.is_aborted or not host.live[location]:
            host.live[location] = False
            episode.add(turn._replace(is_cut=running.end is None))
            del self._running[location]
        if len(places) or episode.is_over:
            self.updated.append(request)

    def _place_waiting(self, host: Any) -> None:
        """Finds rows for requests in the order of their arrival."""
        while self._waiting:
            request = self._waiting[0]
            if request.is_aborted:
                request.episodes[0].is_over = True
                self.updated.append(request)
            elif not self._place(request, host):
                return
            self._waiting.popleft()

    def _place(self, request: Request, host: Any) -> bool:
        """Takes the row that has most of the prompt cached, or a free entry if no row has much."""
        free_rows = [
            row for row in np.ndindex(host.live.shape) if row not in self._running and row not in self._to_start
        ]
        if not free_rows:
            return False
        prompt = request.prompt_ids
        has_media = before_media(prompt) < len(prompt)
        # The last token is always fed, for its logits.
        shareable = np.array(prompt[: min(before_media(prompt), len(prompt) - 1)], int)
        salt = request.cache_salt
        in_entry = {
            entry: readable_tokens(self._entry_lengths[entry], common_length(ids, shareable), self._sizes)
            for entry, ids in self._entry_ids.items()
            if self._entry_salts[entry] == salt
        }

        def cached_tokens(row: Location) -> int:
            shared = in_entry.get(self._entry_of(row), 0)
            if shared != host.prompt_length[row] or self._row_salts[row] != salt:
                return shared
            return shared + reusable_tokens(host, row, shareable[shared:], self._sizes)

        row = max(free_rows, key=lambda row: (cached_tokens(row), -self._last_used[row]))
        to_prefill = min(entry_length(prompt, self._sizes), len(prompt) - 1, self._sizes.prompt_width)
        wants_entry = has_media or 2 * cached_tokens(row) < to_prefill
        first_row = self._row_of_free_entry(free_rows) if wants_entry else None
        if has_media and first_row is None:
            return False

        running = RunningTurn(
            first_row or row, prompt, self._stops.within(request.limits), request.sampling.min_new_tokens
        )
        if first_row:
            placement = _Placement(request, running, to_prefill)
            self._replace_entry(first_row, shareable[:to_prefill], to_prefill, salt, host)
            self._to_prefill.append(placement)
        else:
            placement = _Placement(request, running, in_entry.get(self._entry_of(row), 0))
            request.cached_tokens = cached_tokens(row)
        self._to_start[running.location] = placement
        self._last_used[running.location] = self._calls
        return True

    def _row_of_free_entry(self, free_rows: list[Location]) -> Location | None:
        """Returns the first row of the entry that has been idle for longest, if any is."""
        group_size = self._sizes.group_size
        free_counts = collections.Counter(map(self._entry_of, free_rows))
        free_entries = [entry for entry, count in free_counts.items() if count == group_size]
        if not free_entries:
            return None
        last_used = self._last_used.reshape(self._sizes.shards, -1, group_size).max(-1)
        shard, entry = min(free_entries, key=last_used.__getitem__)
        return shard, entry * group_size

    def _replace_entry(self, first_row: Location, ids: np.ndarray, length: int, salt: str, host: Any) -> None:
        shard, row = first_row
        self._entry_ids[self._entry_of(first_row)] = ids
        self._entry_lengths[self._entry_of(first_row)] = length
        self._entry_salts[self._entry_of(first_row)] = salt
        host.cached[shard, row : row + self._sizes.group_size] = 0

    def _start(self, placement: _Placement, host: Any) -> None:
        request = placement.request
        prompt = request.prompt_ids
        location = placement.running.location
        if self._row_salts[location] != request.cache_salt:
            self._row_salts[location] = request.cache_salt
            host.cached[location] = 0
        write_context(host, location, prompt, placement.prompt_length, request.limits, self._sizes)
        host.episode_id[location] = self._arrivals % 2**31
        self._arrivals += 1
        host.key[location] = request.key
        host.shift[location] = prompt.shift if isinstance(prompt, MultimodalIds) else 0
        host.top_count[location] = request.top_log_probs
        for values, value in zip(jax.tree.leaves(host.sampling), jax.tree.leaves(request.sampling), strict=True):
            values[location] = value
        request.episodes[0].partial = Turn(prompt, ids=[], log_probs=[], choices=[])
        self._last_used[location] = self._calls
        self._running[location] = placement

    def _entry_of(self, row: Location) -> tuple[int, int]:
        return row[0], row[1] // self._sizes.group_size

"""Tracks plain completions, which prefill starts and which are over at their first stop."""

import functools

import numpy as np

from jaxrl.data.turns import Turn
from jaxrl.rollout.requests import Episode
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.trackers.groups import GroupTracker, fetch_entry
from jaxrl.rollout.trackers.tracker import RESUMED_FIELDS, RunningTurn, host_copy, written_back
from jaxrl.sharding.multihost import fetch


class SingleTurnTracker(GroupTracker):
    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Fetches a group once all of it has stopped."""
        episodes = self._follow_new_groups(episodes)
        episodes = self._end_at_host_stops(episodes)
        live = fetch(episodes.live).reshape(self._sizes.shards, self._sizes.prompts, -1)
        stopped = [request for place, request in self._admitted.items() if not live[place].any()]
        ended = [episode for request in stopped for episode in request.episodes if not episode.is_over]
        for episode, turn in self._read_turns(episodes, ended).items():
            self._end_turn(episode, turn)
        self._release_finished()
        return episodes

    def _follow_new_groups(self, episodes: Sequences) -> Sequences:
        """Starts to follow what prefill has begun. A group that was begun before gets its own tokens back."""
        new = list(self._between_turns())
        for episode, request, location in new:
            self._running[episode] = RunningTurn(location, request.prompt_ids, self._stops, self._min_new_tokens)
        resumed = [(episode.partial, self._running[episode]) for episode, _, _ in new if episode.partial]
        if not resumed:
            return episodes
        host = host_copy(episodes, RESUMED_FIELDS)
        # Prefill has also started the members that are over.
        is_followed = np.zeros_like(host.live)
        for running in self._running.values():
            is_followed[running.location] = True
        host.live[~is_followed] = False
        for partial, running in resumed:
            running.resume(partial, host)
        return written_back(episodes, host, RESUMED_FIELDS)

    def _read_turns(self, episodes: Sequences, wanted: list[Episode]) -> dict[Episode, Turn]:
        if not wanted:
            return {}
        host = host_copy(episodes, RESUMED_FIELDS)
        group_size = self._sizes.group_size

        @functools.cache
        def routing_of(entry: int) -> np.ndarray:
            return fetch_entry(episodes.routing, entry, group_size)

        turns = {}
        for episode in wanted:
            running = self._running[episode]
            turn = running.read(host, self._policy_version)
            if episodes.routing.size:
                shard, row = running.location
                entry, member = divmod(row, group_size)
                # The last token is sampled but never fed.
                routing = routing_of(entry)[shard, member, : len(turn.context) + len(turn.ids) - 1].copy()
                if running.earlier:
                    routing[: len(running.earlier.routing)] = running.earlier.routing
                turn = turn._replace(routing=routing)
            turns[episode] = turn
        return self._with_support(episodes, turns)

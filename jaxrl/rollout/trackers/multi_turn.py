"""Tracks episodes of several turns. The host gives each turn its context, of which only what is new is computed."""

from collections.abc import Sequence
from concurrent import futures
from typing import Any

import numpy as np

from jaxrl.data.turns import Turn, TurnLimits, common_length, usable_length
from jaxrl.data.vision.media_tokens import opening_of
from jaxrl.rollout.requests import Episode, NextContext, Request, finished_future
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.context import CONTEXT_FIELDS, entry_length, readable_tokens, write_context
from jaxrl.rollout.trackers.groups import GroupTracker
from jaxrl.rollout.trackers.tracker import RESUMED_FIELDS, Location, RunningTurn, host_copy, written_back
from jaxrl.sharding import multihost

# A quick environment answers within this many seconds, and its episode then misses no call of the loop.
_QUICK_REPLY_SECONDS = 0.005


class MultiTurnTracker(GroupTracker):
    """The tracker for episodes with a stream: those with an environment, and MemGen's.

    An episode that waits for its interaction is not live. It gives up its slot, and keeps its pages if there is room.
    """

    def __init__(
        self, sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int, policy_version: int, in_lockstep: bool
    ):
        super().__init__(sizes, stops, min_new_tokens, policy_version)
        self._in_lockstep = in_lockstep

    def submit(self, request: Request) -> None:
        for episode in request.episodes:
            if not episode.turns:
                opening = episode.interaction.opening if episode.interaction else list(request.prompt_ids)
                episode.next_context = finished_future(opening)
        super().submit(request)

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Hands finished turns to their interactions, and begins the turns whose contexts have come back."""
        episodes = self._end_at_host_stops(episodes)
        live = multihost.fetch(episodes.live)
        ended = {episode: turn.location for episode, turn in self._running.items() if not live[turn.location]}
        for episode, turn in self._read_turns(episodes, list(ended)).items():
            self._end_turn(episode, turn)

        waiting = {episode: (request, location) for episode, request, location in self._between_turns()}
        if not self._in_lockstep:
            futures.wait(_replies([episode for episode in ended if episode in waiting]), _QUICK_REPLY_SECONDS)
            if not live.any():
                futures.wait(_replies(list(waiting)), return_when=futures.FIRST_COMPLETED)
        due = self._due(list(waiting), live.sum())
        over = [location for episode, location in ended.items() if episode.is_over]
        if not due and not over:
            return episodes

        changed = {*CONTEXT_FIELDS, "turn"}
        if any(episode.partial for episode in due):
            changed.update(RESUMED_FIELDS)
        host = host_copy(episodes, sorted(changed))
        for episode, (context, limits) in zip(due, _take_replies(due), strict=True):
            request, location = waiting[episode]
            if context is None:
                episode.is_over = True
                over.append(location)
            else:
                self._begin_turn(episode, request.prompt_ids, context, limits, host, location)
        for location in over:
            host.cached[location] = 0
        self._release_finished()
        return written_back(episodes, host, sorted(changed))

    def _to_prefill(self, request: Request) -> Sequence[int]:
        return opening_of(request.prompt_ids, entry_length(request.prompt_ids, self._sizes))

    def _due(self, waiting: list[Episode], live_count: int) -> list[Episode]:
        """Returns the episodes whose replies are to be taken now. In lockstep: once as many wait as are live."""
        if not self._in_lockstep:
            return [episode for episode, reply in zip(waiting, _replies(waiting), strict=True) if reply.done()]
        have_context = [episode for episode in waiting if episode.partial or not episode.turns]
        between_turns = len(waiting) - len(have_context)
        return waiting if between_turns >= live_count + len(have_context) else have_context

    def _read_turns(self, episodes: Sequences, wanted: list[Episode]) -> dict[Episode, Turn]:
        if not wanted:
            return {}
        host = host_copy(episodes, [*RESUMED_FIELDS, "choices", "stream", "prompt_length"])
        turns = {}
        for episode in wanted:
            running = self._running[episode]
            turn = running.read(host, self._policy_version)
            after_context = host.stream[running.location][len(turn.context) - host.prompt_length[running.location] :]
            # Latents, which have negative ids, may lie between the turn's tokens.
            last_token_place = np.flatnonzero(after_context >= 0)[len(turn.ids) - 1]
            turns[episode] = turn._replace(fed=after_context[: last_token_place + 1].tolist())
        return self._with_support(episodes, turns)

    def _begin_turn(
        self,
        episode: Episode,
        prompt: Sequence[int],
        context: list[int],
        limits: TurnLimits,
        host: Any,
        location: Location,
    ) -> None:
        """Writes a turn into `host`. It reads as much of its group's prompt as its context starts with."""
        in_common = common_length(prompt[: host.prompt_length[location]], context[:-1])
        readable = readable_tokens(entry_length(prompt, self._sizes), in_common, self._sizes)
        prompt_length = usable_length(prompt, context[:readable])
        write_context(host, location, context, prompt_length, limits, self._sizes)
        host.turn[location] = len(episode.turns)
        running = RunningTurn(location, context, self._stops.within(limits), self._min_new_tokens)
        if episode.partial:
            host.stream[location][host.unsampled[location] :][: len(episode.partial.ids)] = episode.partial.ids
            running.resume(episode.partial, host)
        self._running[episode] = running


def _replies(episodes: list[Episode]) -> list[futures.Future[NextContext]]:
    return [episode.next_context for episode in episodes if episode.next_context]


def _take_replies(episodes: list[Episode]) -> list[tuple[NextContext, TurnLimits]]:
    """Waits for these episodes' next contexts. Each comes from the host that runs its interaction."""

    def local_replies() -> list[tuple[NextContext, TurnLimits]]:
        contexts = [reply.result() for reply in _replies(episodes)]
        limits = [episode.interaction.limits if episode.interaction else TurnLimits() for episode in episodes]
        return list(zip(contexts, limits, strict=True))

    by_episode = zip(*multihost.gather(local_replies), strict=True)
    given = (next(reply for reply in by_host if reply[0] != []) for by_host in by_episode)
    return [(context, TurnLimits(*limits)) for context, limits in given]

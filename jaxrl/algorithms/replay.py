"""Takes a snapshot of a rollout that is under way, and brings a newly opened one back to it."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.data.carried import CarriedEpisode, CarriedRollout
from jaxrl.rollout.requests import Episode, Request
from jaxrl.sharding import multihost

logger = logging.getLogger(__name__)


def snapshot(requests: Sequence[Request]) -> CarriedRollout:
    episodes = (episode for request in requests for episode in request.episodes)
    stored = tuple(CarriedEpisode(tuple(episode.turns), episode.partial, episode.is_over) for episode in episodes)
    return CarriedRollout(requests[0].key, stored)


def replay(requests: Sequence[Request], stored: CarriedRollout) -> None:
    """Gives new episodes their stored turns, and plays those to their environments again, all side by side.

    An episode keeps its turns up to the first whose context now differs, and is sampled anew from there.
    """
    opened = [(episode, request.prompt_ids) for request in requests for episode in request.episodes]
    replays = [_Replay(*new, old) for new, old in zip(opened, stored.episodes, strict=True)]
    changed = 0
    while replays:
        is_on_track = _are_on_track(replays)
        changed += is_on_track.count(False)
        on_track = [episode for episode, is_same in zip(replays, is_on_track, strict=True) if is_same]
        replays = [episode for episode in on_track if episode.advance()]
    if changed:
        logger.warning(
            "%d carried episodes now get another prompt or observation than before, and are sampled anew from there.",
            changed,
        )


class _Replay(NamedTuple):
    episode: Episode
    prompt_ids: Sequence[int]
    stored: CarriedEpisode

    def is_on_track(self) -> bool:
        """Returns whether the episode has come to the stored context of its next turn, or to its stored end."""
        episode = self.episode
        if episode.next_context:
            context = episode.next_context.result()
        else:
            context = episode.interaction.opening if episode.interaction else list(self.prompt_ids)
        if context == []:  # Another host runs its environment.
            return True
        next_turn = (*self.stored.turns, self.stored.partial)[len(episode.turns)]
        if next_turn:
            return context == list(next_turn.context)
        return context is None or not self.stored.is_over

    def advance(self) -> bool:
        """Gives the episode its next stored turn. Returns whether a reply to that is to come."""
        episode = self.episode
        if len(episode.turns) == len(self.stored.turns):
            episode.partial = self.stored.partial
            episode.is_over = self.stored.is_over
            return False
        episode.add(self.stored.turns[len(episode.turns)])
        return not episode.is_over


def _are_on_track(replays: list[_Replay]) -> list[bool]:
    by_host = multihost.gather(lambda: [episode.is_on_track() for episode in replays])
    return np.all(by_host, axis=0).tolist()

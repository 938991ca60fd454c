"""Tracks episodes of several turns. The host gives each turn its context, of which only what is new is computed."""

import dataclasses
from collections.abc import Iterable, Sequence
from concurrent import futures
from typing import Any, Protocol

import jax
import numpy as np

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.turns import Turn, common_length, joined, object_array, share_prompt, usable_length
from jaxrl.rollout.requests import RequestTracker
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import Sequences
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding import multihost

NextContext = list[int] | None
# A quick environment answers within this many seconds, and its episode then misses no call of the loop.
_QUICK_REPLY_SECONDS = 0.005
# The fields of `Sequences` that the host changes between turns.
_HOST_WRITTEN_FIELDS = "live", "length", "cached", "prompt_length", "stream", "unsampled", "turn"


class Interaction(Protocol):
    """The other side of an episode, such as an environment, which answers each of the model's turns."""

    opening: list[int]
    """The context of the first turn."""

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        """Returns the whole context of the next turn, or None to end the episode. `cut` means that no stop came."""


@dataclasses.dataclass
class NoInteraction:
    """An interaction that ends its episode after the first turn."""

    opening: list[int]

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        return _finished_future(None)


@dataclasses.dataclass
class RemoteInteraction:
    """A stand-in for an interaction that runs on another host. Its empty reply gives way to that host's."""

    opening: list[int]

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        return _finished_future([])


class MultiTurnTracker(RequestTracker):
    """The tracker for episodes with a stream: those with an environment, and MemGen's.

    An episode that waits for its interaction is not live. It gives up its slot, and keeps its pages if there is room.
    """

    def __init__(
        self,
        prompts: Sequence[Sequence[int]],
        sizes: EngineSizes,
        stops: StopCriteria,
        min_new_tokens: int,
        interactions: Sequence[Interaction],
        in_lockstep: bool = False,
    ):
        super().__init__(prompts, sizes, stops, min_new_tokens)
        self._in_lockstep = in_lockstep
        self._interactions = interactions
        self._turns = [list[Turn]() for _ in interactions]
        self._pending_replies = {
            episode_id: _finished_future(interaction.opening) for episode_id, interaction in enumerate(interactions)
        }
        """By episode id, the context of the next turn, which its interaction may still be working on."""
        self._active_contexts: dict[int, list[int]] = {}
        """By episode id, the context of each turn that is being sampled."""

    def process_outputs(self, episodes: Sequences) -> Sequences:
        """Hands finished turns to their interactions, and begins the turns whose contexts have come back."""
        group_size = self._sizes.group_size
        entry_prompt = self._entry_prompt[..., None]
        episode_ids = np.where(entry_prompt < 0, -1, entry_prompt * group_size + np.arange(group_size))
        episode_ids = episode_ids.reshape(len(episode_ids), -1)
        episodes = self._end_at_stop_strings(episodes, np.isin(episode_ids, list(self._active_contexts)))
        live = multihost.fetch(episodes.live)
        # The shard and the row of each admitted episode.
        locations = {int(episode_ids[shard, row]): (shard, row) for shard, row in np.argwhere(episode_ids >= 0)}
        ended = [episode_id for episode_id in self._active_contexts if not live[locations[episode_id]]]
        if live.any() and not ended and not self._due(locations, live.sum()):
            return episodes

        fetched = jax.tree.map(multihost.fetch, episodes.replace(prompt=None, latents=None))
        for episode_id in ended:
            self._end_turn(episode_id, fetched, locations[episode_id])
        if not self._in_lockstep:
            futures.wait([self._pending_replies[episode_id] for episode_id in ended], _QUICK_REPLY_SECONDS)
            if not live.any():
                pending = [self._pending_replies[episode_id] for episode_id in self._awaiting_reply(locations)]
                futures.wait(pending, return_when=futures.FIRST_COMPLETED)
        due = self._due(locations, live.sum())
        for episode_id, context in self._take_replies(due).items():
            if context is None:
                fetched.cached[locations[episode_id]] = 0
            else:
                self._begin_turn(episode_id, context, fetched, locations[episode_id])

        is_unfinished = np.isin(episode_ids, [*self._active_contexts, *self._pending_replies])
        group_is_unfinished = is_unfinished.reshape(*self._entry_prompt.shape, group_size).any(-1)
        self._entry_prompt[~group_is_unfinished] = -1
        written = {
            name: multihost.place(getattr(fetched, name), getattr(episodes, name).sharding)
            for name in _HOST_WRITTEN_FIELDS
        }
        return episodes.replace(**written)

    def _awaiting_reply(self, admitted: Iterable[int]) -> list[int]:
        return [episode_id for episode_id in admitted if episode_id in self._pending_replies]

    def _due(self, admitted: Iterable[int], live_count: int) -> list[int]:
        """Returns the episodes whose replies are to be taken now. In lockstep: once as many wait as are live."""
        waiting = self._awaiting_reply(admitted)
        if not self._in_lockstep:
            return [episode_id for episode_id in waiting if self._pending_replies[episode_id].done()]
        unstarted = [episode_id for episode_id in waiting if not self._turns[episode_id]]
        between_turns = len(waiting) - len(unstarted)
        return waiting if between_turns >= live_count + len(unstarted) else unstarted

    def _take_replies(self, episode_ids: list[int]) -> dict[int, NextContext]:
        """Waits for these episodes' next contexts. Each comes from the host that runs its interaction."""

        def local_replies() -> list[NextContext]:
            return [self._pending_replies.pop(episode_id).result() for episode_id in episode_ids]

        by_host = multihost.gather(local_replies)
        contexts = {}
        for episode_id, *replies in zip(episode_ids, *by_host, strict=True):
            contexts[episode_id] = next(reply for reply in replies if reply != [])
        return contexts

    def _end_turn(self, episode_id: int, fetched: Any, location: tuple) -> None:
        """Records a finished turn, and asks for the reply to it. `fetched` is the host's copy of `Sequences`."""
        length = self._stop_string_end[episode_id] or fetched.length[location]

        def of_turn(per_token: np.ndarray) -> np.ndarray:
            return per_token[location][:length].copy()

        ids = of_turn(fetched.tokens)
        log_probs = of_turn(fetched.log_probs)
        entropy = of_turn(fetched.entropy)
        choices = jax.tree.map(of_turn, fetched.choices)
        is_cut = not self._stop_string_end[episode_id] and ids[-1] not in self._stops.ids
        context = self._active_contexts.pop(episode_id)
        after_context = fetched.stream[location][len(context) - fetched.prompt_length[location] :]
        # Latents, which have negative ids, may lie between the turn's tokens.
        last_token_place = np.flatnonzero(after_context >= 0)[length - 1]
        fed = after_context[: last_token_place + 1].tolist()
        self._turns[episode_id].append(Turn(context, ids.tolist(), log_probs, entropy, is_cut, choices, fed))
        self._pending_replies[episode_id] = self._interactions[episode_id].reply(ids.tolist(), is_cut)

    def _begin_turn(self, episode_id: int, context: list[int], fetched: Any, location: tuple) -> None:
        """Writes a new turn into `fetched`, keeping as much of the episode's KV cache as still holds.

        The episode reads as much of its group's prompt as the context starts with. The rest is its own stream.
        """
        prompt = self._prompts[episode_id // self._sizes.group_size]
        old_prompt_length = fetched.prompt_length[location]
        prompt_length = usable_length(prompt, context[: min(old_prompt_length, len(context) - 1)])
        after_prompt = context[prompt_length:]
        stream = fetched.stream[location]
        cached = 0
        if prompt_length == old_prompt_length:
            cached = common_length(stream[: fetched.cached[location]], after_prompt[:-1])
        stream[: len(after_prompt)] = after_prompt
        fetched.live[location] = True
        fetched.turn[location] = len(self._turns[episode_id])
        fetched.length[location] = 0
        fetched.prompt_length[location] = prompt_length
        fetched.unsampled[location] = len(after_prompt)
        fetched.cached[location] = cached
        self._active_contexts[episode_id] = context
        self._searched_length[episode_id] = self._min_new_tokens
        self._stop_string_end[episode_id] = 0

    def results(self) -> RolloutBatch:
        def join_turns(name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
            parts = [[getattr(turn, name) for turn in turns] for turns in self._turns]
            return joined(parts, dtype, self._sizes.max_new_tokens)

        token_ids, lengths = join_turns("ids", np.int32)
        log_probs, _ = join_turns("log_probs", np.float32)
        entropy, _ = join_turns("entropy", np.float32)
        group_size = self._sizes.group_size
        groups = (self._turns[first : first + group_size] for first in range(0, len(self._turns), group_size))
        return RolloutBatch(
            [share_prompt(prompt, group) for prompt, group in zip(self._prompts, groups, strict=True)],
            token_ids=token_ids,
            lengths=lengths,
            sampler_log_probs=log_probs,
            entropy=entropy,
            truncated=np.array([turns[-1].is_cut for turns in self._turns]),
            draft_counts=np.zeros((len(lengths), 2), np.int32),
            turns=object_array(self._turns),
        )


def _finished_future(context: NextContext) -> futures.Future[NextContext]:
    future = futures.Future[NextContext]()
    future.set_result(context)
    return future

"""Episodes of several turns. The host gives each turn its context, of which only what is new is computed."""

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
_PATIENCE = 0.005
_WRITTEN = "live", "length", "cached", "prompt_length", "stream", "unsampled", "turn"


class Interaction(Protocol):
    opening: list[int]

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        """Returns the whole context of the next turn, or None to end the episode. `cut` means that no stop came."""


@dataclasses.dataclass
class NoInteraction:
    """Ends an episode after its first turn."""

    opening: list[int]

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        return _at_hand(None)


@dataclasses.dataclass
class RemoteInteraction:
    """Stands for a partner on another host. Its empty reply gives way to that host's."""

    opening: list[int]

    def reply(self, ids: list[int], cut: bool) -> futures.Future[NextContext]:
        return _at_hand([])


class MultiTurnTracker(RequestTracker):
    """An episode that waits for its partner is not live. It gives up its slot, and keeps its pages if there is room."""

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
        self._awaited = {number: _at_hand(interaction.opening) for number, interaction in enumerate(interactions)}
        self._speaking: dict[int, list[int]] = {}
        """The context of each turn that is being sampled."""

    def process_outputs(self, episodes: Sequences) -> Sequences:
        size = self._sizes.group_size
        numbers = np.where(self._held[..., None] < 0, -1, self._held[..., None] * size + np.arange(size))
        numbers = numbers.reshape(len(numbers), -1)
        episodes = self._end_at_stop_strings(episodes, np.isin(numbers, list(self._speaking)))
        live = multihost.fetch(episodes.live)
        places = {int(numbers[at]): at for at in map(tuple, np.argwhere(numbers >= 0))}
        ended = [number for number in self._speaking if not live[places[number]]]
        if live.any() and not ended and not self._due(places, live.sum()):
            return episodes

        host = jax.tree.map(multihost.fetch, episodes.replace(prompt=None, latents=None))
        for number in ended:
            self._end_turn(number, host, places[number])
        if not self._in_lockstep:
            futures.wait([self._awaited[number] for number in ended], _PATIENCE)
            if not live.any():
                awaited = [self._awaited[number] for number in places if number in self._awaited]
                futures.wait(awaited, return_when=futures.FIRST_COMPLETED)
        for number, context in self._replies(self._due(places, live.sum())).items():
            if context is None:
                host.cached[places[number]] = 0
            else:
                self._begin_turn(number, context, host, places[number])
        goes_on = np.isin(numbers, [*self._speaking, *self._awaited]).reshape(*self._held.shape, size)
        self._held[~goes_on.any(-1)] = -1
        written = {name: multihost.place(getattr(host, name), getattr(episodes, name).sharding) for name in _WRITTEN}
        return episodes.replace(**written)

    def _due(self, admitted: Iterable[int], live: int) -> list[int]:
        """Returns the episodes whose replies are to be taken now. In lockstep: once as many wait as are live."""
        awaited = [number for number in admitted if number in self._awaited]
        if not self._in_lockstep:
            return [number for number in awaited if self._awaited[number].done()]
        openings = [number for number in awaited if not self._turns[number]]
        return awaited if len(awaited) - len(openings) >= live + len(openings) else openings

    def _replies(self, numbers: list[int]) -> dict[int, NextContext]:
        by_host = multihost.gather(lambda: [self._awaited.pop(number).result() for number in numbers])
        return {number: next(it for it in given if it != []) for number, *given in zip(numbers, *by_host, strict=True)}

    def _end_turn(self, number: int, host: Any, at: tuple) -> None:
        length = self._string_end[number] or host.length[at]
        ids, log_probs, entropy = (array[at][:length].copy() for array in (host.tokens, host.log_probs, host.entropy))
        is_cut = not self._string_end[number] and ids[-1] not in self._stops.ids
        choices = jax.tree.map(lambda array: array[at][:length].copy(), host.choices)
        context = self._speaking.pop(number)
        fed = host.stream[at][len(context) - host.prompt_length[at] :]
        fed = fed[: np.flatnonzero(fed >= 0)[length - 1] + 1].tolist()
        self._turns[number].append(Turn(context, ids.tolist(), log_probs, entropy, is_cut, choices, fed))
        self._awaited[number] = self._interactions[number].reply(ids.tolist(), is_cut)

    def _begin_turn(self, number: int, context: list[int], host: Any, at: tuple) -> None:
        """The episode reads as much of its group's prompt as the context starts with. The rest is its own stream."""
        prompt = self._prompts[number // self._sizes.group_size]
        before = host.prompt_length[at]
        shared = usable_length(prompt, context[: min(before, len(context) - 1)])
        own = context[shared:]
        stream = host.stream[at]
        cached = common_length(stream[: host.cached[at]], own[:-1]) if shared == before else 0
        stream[: len(own)] = own
        host.live[at] = True
        host.turn[at] = len(self._turns[number])
        host.length[at] = 0
        host.prompt_length[at] = shared
        host.unsampled[at] = len(own)
        host.cached[at] = cached
        self._speaking[number], self._checked[number], self._string_end[number] = context, self._min_new_tokens, 0

    def results(self) -> RolloutBatch:
        def rows(name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
            parts = [[getattr(turn, name) for turn in turns] for turns in self._turns]
            return joined(parts, dtype, self._sizes.max_new_tokens)

        size = self._sizes.group_size
        (tokens, length) = rows("ids", np.int32)
        groups = (self._turns[first : first + size] for first in range(0, len(self._turns), size))
        return RolloutBatch(
            [share_prompt(prompt, group) for prompt, group in zip(self._prompts, groups, strict=True)],
            token_ids=tokens,
            lengths=length,
            sampler_log_probs=rows("log_probs", np.float32)[0],
            entropy=rows("entropy", np.float32)[0],
            truncated=np.array([turns[-1].is_cut for turns in self._turns]),
            draft_counts=np.zeros((len(length), 2), np.int32),
            turns=object_array(self._turns),
        )


def _at_hand(context: NextContext) -> futures.Future[NextContext]:
    future = futures.Future[NextContext]()
    future.set_result(context)
    return future

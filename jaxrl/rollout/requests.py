"""Defines what the engine is asked for, and the records in which it leaves what it has sampled."""

import dataclasses
from collections.abc import Sequence
from concurrent import futures
from typing import Protocol

import jax
import numpy as np
from jaxtyping import PRNGKeyArray, UInt32

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.turns import Turn, TurnLimits, joined, object_array, share_prompt
from jaxrl.rollout.sampling import SamplingParams

NextContext = list[int] | None


class Interaction(Protocol):
    """The other side of an episode, such as an environment, which answers each of the model's turns."""

    opening: list[int]
    """The context of the first turn."""
    limits: TurnLimits
    """For the turn whose context it gave last."""

    def reply(self, turn: Turn) -> futures.Future[NextContext]:
        """Returns the whole context of the next turn, or None to end the episode."""


@dataclasses.dataclass(eq=False)
class Episode:
    """One completion, or several turns with an interaction, as far as it has come. The engine fills it in."""

    interaction: Interaction | None = None
    turns: list[Turn] = dataclasses.field(default_factory=list)
    """Those that are finished."""
    partial: Turn | None = None
    """What the next turn has sampled so far. An engine that is given it goes on from there."""
    next_context: futures.Future[NextContext] | None = None
    """The interaction's reply to the last of `turns`."""
    is_over: bool = False

    def add(self, turn: Turn) -> None:
        """Records a finished turn, and asks for the reply to it."""
        self.turns.append(turn)
        self.partial = None
        if self.interaction:
            self.next_context = self.interaction.reply(turn)
        else:
            self.is_over = True


@dataclasses.dataclass(eq=False)
class Request:
    """A prompt with its group of episodes."""

    prompt_ids: Sequence[int]
    episodes: list[Episode]
    key: UInt32[np.ndarray, "2"]
    """The data of a random key."""
    index: int = 0
    """Keeps apart the draws of requests that share a key."""

    # For an engine whose sizes are `per_request`.
    sampling: SamplingParams = dataclasses.field(default_factory=SamplingParams)
    limits: TurnLimits = dataclasses.field(default_factory=TurnLimits)
    top_log_probs: int = 0
    cache_salt: str = ""
    """It shares cached tokens only with requests that have the same."""
    cached_tokens: int = 0
    """How many tokens of the prompt the engine found in its cache."""
    is_aborted: bool = False

    @property
    def is_done(self) -> bool:
        return all(episode.is_over for episode in self.episodes)


def group_requests(
    prompt_ids: Sequence[Sequence[int]],
    group_size: int,
    key: PRNGKeyArray,
    interactions: Sequence[Interaction] | None = None,
) -> list[Request]:
    """Returns a request for each prompt. `interactions` has one for each episode, group after group."""
    key_data = np.asarray(jax.random.key_data(key))
    count = len(prompt_ids) * group_size
    episodes = [Episode(interactions[number] if interactions else None) for number in range(count)]
    return [
        Request(prompt, episodes[index * group_size : (index + 1) * group_size], key_data, index)
        for index, prompt in enumerate(prompt_ids)
    ]


def as_batch(requests: Sequence[Request], max_new_tokens: int) -> RolloutBatch:
    """Joins requests that are done."""
    turns = [episode.turns for request in requests for episode in request.episodes]
    last_turns = [episode_turns[-1] for episode_turns in turns]

    def join_turns(name: str, dtype: type) -> tuple[np.ndarray, np.ndarray]:
        parts = [[getattr(turn, name) for turn in episode_turns] for episode_turns in turns]
        return joined(parts, dtype, max_new_tokens)

    has_streams = last_turns[0].fed is not None
    has_routing = last_turns[0].routing is not None
    token_ids, lengths = join_turns("ids", np.int32)
    log_probs, _ = join_turns("log_probs", np.float32)
    support_ids = None
    if last_turns[0].support_ids is not None:
        log_probs -= join_turns("support_log_mass", np.float32)[0]
        support_ids = object_array([np.concatenate([turn.support_ids for turn in episode]) for episode in turns])
    return RolloutBatch(
        [_shared_prompt(request) if has_streams else request.prompt_ids for request in requests],
        token_ids,
        lengths,
        sampler_log_probs=log_probs,
        support_ids=support_ids,
        entropy=join_turns("entropy", np.float32)[0],
        policy_versions=join_turns("policy_versions", np.int32)[0],
        truncated=np.array([turn.is_cut for turn in last_turns]),
        draft_counts=np.array([turn.draft_counts for turn in last_turns], np.int32),
        routing=object_array([turn.routing for turn in last_turns]) if has_routing else None,
        turns=object_array(turns) if has_streams else None,
    )


def _shared_prompt(request: Request) -> Sequence[int]:
    return share_prompt(request.prompt_ids, [episode.turns for episode in request.episodes])


def finished_future(context: NextContext) -> futures.Future[NextContext]:
    future = futures.Future[NextContext]()
    future.set_result(context)
    return future

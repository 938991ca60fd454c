"""Opens a batch of episodes for the engine, with their environments if there are any, and joins what comes of them."""

import contextlib
import dataclasses
from collections.abc import Sequence
from concurrent import futures
from typing import Any, Protocol

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.turns import Turn, TurnLimits, object_array
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.envs.agent_loop import EpisodeResult
from jaxrl.errors import EpisodeError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.requests import Interaction, NextContext, as_batch, finished_future, group_requests
from jaxrl.sharding import multihost


class EpisodeFactory(Protocol):
    """What answers the model in a job: its environment and tools, or its agent."""

    has_score: bool

    def encoder_for(self, row: Row) -> PromptEncoder:
        """Returns the encoder that describes the row's tools."""

    def encode(self, row: Row) -> list[int]:
        """Returns ids as long as the row's opening is likely to be."""

    def started(
        self, rows: Sequence[Row], seeds: Sequence[int], max_new_tokens: int
    ) -> contextlib.AbstractContextManager[Sequence[Any]]:
        """Gives an `Interaction` for each row that is also its `EpisodeResult`, and closes them all afterwards."""


@dataclasses.dataclass
class RemoteInteraction:
    """A stand-in for an interaction that runs on another host. Its empty reply gives way to that host's."""

    opening: list[int]
    limits: TurnLimits = dataclasses.field(default_factory=TurnLimits)

    def reply(self, turn: Turn) -> futures.Future[NextContext]:
        return finished_future([])


class OpenRollout(contextlib.ExitStack):
    """A group of episodes for each row, as `requests`. Each host runs the environments of its share of the rows.

    Leaving it as a context closes them.
    """

    def __init__(
        self,
        environments: EpisodeFactory | None,
        config: RolloutConfig,
        rows: Sequence[Row],
        prompt_ids: Sequence[Sequence[int]],
        key: PRNGKeyArray,
    ):
        super().__init__()
        self._rows = rows
        self._config = config
        self._has_environments = environments is not None
        self._local_loops: list[Any] = []
        interactions = None
        if environments:
            with contextlib.ExitStack() as stack:
                interactions = self._start(environments, key, stack)
                self.push(stack.pop_all())
            prompt_ids = [interaction.opening for interaction in interactions[:: config.group_size]]
        self.prompt_ids = prompt_ids
        self.requests = group_requests(prompt_ids, config.group_size, key, interactions)

    def finish(self) -> RolloutBatch:
        """Closes the environments, and joins the requests, which have to be done."""
        batch = dataclasses.replace(as_batch(self.requests, self._config.max_new_tokens), rows=self._rows)
        if not self._has_environments:
            return batch

        def local_results() -> list[dict[str, Any]]:
            self.close()
            return list(map(dataclasses.asdict, self._local_loops))

        results = [EpisodeResult(**fields) for from_host in multihost.gather(local_results) for fields in from_host]
        truncated = batch.truncated | [result.truncated for result in results]
        return dataclasses.replace(batch, truncated=truncated, episode_results=object_array(results))

    def _start(self, environments: EpisodeFactory, key: PRNGKeyArray, stack: contextlib.ExitStack) -> list[Interaction]:
        rows = self._rows
        group_size = self._config.group_size
        seeds = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2**31, size=len(rows))
        local_groups = multihost.share(len(rows))
        local_rows = [rows[group] for group in local_groups for _ in range(group_size)]
        local_seeds = np.repeat(seeds[local_groups], group_size).tolist()

        def local_openings() -> list[list[int]]:
            starting = environments.started(local_rows, local_seeds, self._config.max_new_tokens)
            self._local_loops.extend(stack.enter_context(starting))
            return [_sendable(agent_loop.opening) for agent_loop in self._local_loops]

        openings = [opening for from_host in multihost.gather(local_openings) for opening in from_host]
        interactions: list[Interaction] = list(map(RemoteInteraction, openings))
        interactions[local_groups.start * group_size : local_groups.stop * group_size] = self._local_loops
        return interactions


def _sendable(opening: list[int]) -> list[int]:
    """Returns an episode's first context, after checking that it can be sent to the other hosts."""
    if multihost.count() > 1 and media_items_of([opening]):
        raise EpisodeError("An episode that opens with an image cannot be played on several hosts. Use one host.")
    return opening


def are_lost(batch: RolloutBatch) -> Bool[np.ndarray, "episodes"]:
    """Returns which episodes broke their environment, as by making it hang."""
    if batch.episode_results is None:
        return np.zeros(len(batch.lengths), bool)
    return np.array([result.is_lost for result in batch.episode_results])


def episode_metrics(batch: RolloutBatch) -> dict[str, float]:
    """Returns the means of the environment's metrics and of MemGen's decisions, over the episodes that have them."""
    by_episode: list[dict[str, Any]] = []
    if batch.episode_results is not None:
        by_episode += [result.metrics for result in batch.episode_results]
    if batch.turns is not None:
        for turns in batch.turns:
            flags = [name for name, values in (turns[0].choices or {}).items() if values.dtype == bool]
            by_episode.append({name: sum(turn.choices[name].sum() for turn in turns) for name in flags})
    means = {}
    for name in sorted({name for metrics in by_episode for name in metrics}):
        means[f"episode/{name}"] = float(np.mean([metrics[name] for metrics in by_episode if name in metrics]))
    return means

"""Runs episodes with an environment: the engine writes each reply, and an `AgentLoop` answers it."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, PRNGKeyArray

from jaxrl.data.batch import RolloutBatch
from jaxrl.data.rows import Row
from jaxrl.data.turns import object_array
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.envs.agent_loop import AgentLoop, EpisodeResult
from jaxrl.envs.factory import EnvFactory
from jaxrl.errors import EpisodeError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.multi_turn import Interaction, RemoteInteraction
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.sharding import multihost

# Returns the engine's sizes for some prompts. An environment may write its own, so they are not known beforehand.
ChooseSizes = Callable[[Sequence[Sequence[int]]], EngineSizes]


def run_episodes(
    engine: Engine,
    environments: EnvFactory,
    config: RolloutConfig,
    rows: Sequence[Row],
    key: PRNGKeyArray,
    choose_sizes: ChooseSizes,
    *,
    in_lockstep: bool,
) -> RolloutBatch:
    """Runs a group of episodes for each row. Each host runs the environments of its share of the rows."""
    group_size = config.group_size
    seeds = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2**31, size=len(rows))
    local_groups = multihost.share(len(rows))
    local_rows = [rows[group] for group in local_groups for _ in range(group_size)]
    local_seeds = np.repeat(seeds[local_groups], group_size).tolist()
    starting = environments.started(local_rows, local_seeds, config.max_new_tokens)
    agent_loops: list[AgentLoop] = []
    with contextlib.ExitStack() as stack:

        def start() -> list[list[int]]:
            agent_loops.extend(stack.enter_context(starting))
            return [_sendable(agent_loop.opening) for agent_loop in agent_loops]

        def finish() -> list[dict[str, Any]]:
            stack.close()
            return list(map(dataclasses.asdict, agent_loops))

        openings = [opening for from_host in multihost.gather(start) for opening in from_host]
        interactions: list[Interaction] = list(map(RemoteInteraction, openings))
        local_episodes = slice(local_groups.start * group_size, local_groups.stop * group_size)
        interactions[local_episodes] = agent_loops
        prompt_ids = openings[::group_size]
        batch = engine.generate(prompt_ids, choose_sizes(prompt_ids), key, interactions, in_lockstep=in_lockstep)
        results = [EpisodeResult(**fields) for from_host in multihost.gather(finish) for fields in from_host]
    truncated = batch.truncated | [result.truncated for result in results]
    return dataclasses.replace(batch, truncated=truncated, episode_results=object_array(results))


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

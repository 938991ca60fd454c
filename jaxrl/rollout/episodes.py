"""A job's rollouts, for training and for evaluation: single turns, or episodes with its environment."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.data.rows import Row
from jaxrl.data.turns import object_array
from jaxrl.data.vision.media_tokens import media_items_of
from jaxrl.envs.agent_loop import AgentLoop, EpisodeResult
from jaxrl.errors import EpisodeError
from jaxrl.job.job import EvaluationJob
from jaxrl.models.trainable import Params
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import sample
from jaxrl.rollout.multi_turn import Interaction, RemoteInteraction
from jaxrl.rollout.requests import Rollout
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.sharding import multihost


@dataclasses.dataclass(frozen=True)
class Player:
    job: EvaluationJob
    settings: RolloutConfig
    step: DecodeStep
    params: Params
    sizes: Callable[[Sequence[Sequence[int]]], EngineSizes]
    """Of the sampler for some prompts."""
    keep_features: bool = False

    def __call__(self, rows: Sequence[Row], prompts: Sequence[Sequence[int]], key: PRNGKeyArray) -> Rollout:
        job = self.job
        size = self.settings.group_size
        run = functools.partial(sample, self.step, key=key, stops=job.stops, keep_features=self.keep_features)
        if job.environments is None:
            return run(self.sizes(prompts), job.mesh, self.params, prompts)
        seeds = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2**31, size=len(rows))
        own = multihost.share(len(rows))
        episode_results = list[AgentLoop]()
        each = [row for row in (rows[at] for at in own) for _ in range(size)], np.repeat(seeds[own], size).tolist()
        starting = job.environments.started(*each, self.settings.max_new_tokens)
        in_lockstep = job.device.is_cpu if job.config.run.deterministic is None else job.config.run.deterministic
        with contextlib.ExitStack() as stack:

            def begin() -> list[list[int]]:
                episode_results.extend(stack.enter_context(starting))
                return [_sendable(episode_result.opening) for episode_result in episode_results]

            def end() -> list[dict[str, Any]]:
                stack.close()
                return list(map(dataclasses.asdict, episode_results))

            openings = [opening for of_host in multihost.gather(begin) for opening in of_host]
            interactions: list[Interaction] = list(map(RemoteInteraction, openings))
            interactions[own.start * size : own.stop * size] = episode_results
            prompts = openings[::size]
            rollout = run(
                self.sizes(prompts), job.mesh, self.params, prompts, interactions=interactions, in_lockstep=in_lockstep
            )
            outcomes = [EpisodeResult(**fields) for of_host in multihost.gather(end) for fields in of_host]
        truncated = rollout.truncated | [outcome.truncated for outcome in outcomes]
        return dataclasses.replace(rollout, truncated=truncated, episode_results=object_array(outcomes))


def _sendable(opening: list[int]) -> list[int]:
    if multihost.count() > 1 and media_items_of([opening]):
        raise EpisodeError("An episode that opens with a picture cannot be played on several hosts. Use one host.")
    return opening


def are_lost(rollout: Rollout) -> np.ndarray:
    if rollout.episode_results is None:
        return np.zeros(len(rollout.length), bool)
    return np.array([episode_result.is_lost for episode_result in rollout.episode_results])


def last_replies(job: EvaluationJob, rollout: Rollout) -> list[str]:
    return job.encoder.decode(rollout.last_turns, job.stops.ids)


def episode_metrics(rollout: Rollout) -> dict[str, float]:
    """Returns the means of the environment's figures and of the sampler's choices, over the episodes that have them."""
    figures = (
        []
        if rollout.episode_results is None
        else [episode_result.metrics for episode_result in rollout.episode_results]
    )
    for turns in () if rollout.turns is None else rollout.turns:
        flags = [name for name, values in (turns[0].choices or {}).items() if values.dtype == bool]
        figures.append({name: sum(turn.choices[name].sum() for turn in turns) for name in flags})
    names = sorted({name for metrics in figures for name in metrics})
    return {f"episode/{name}": float(np.mean([it[name] for it in figures if name in it])) for name in names}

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
from jaxrl.data.turns import of_objects
from jaxrl.data.vision.pictures import shots_of
from jaxrl.envs.dialogue import Dialogue, Outcome
from jaxrl.errors import EpisodeError
from jaxrl.models.tuning import Params
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.desk import Rollout
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sizes import SamplerSizes
from jaxrl.rollout.step import PlainStep
from jaxrl.rollout.turns import Elsewhere, Partner
from jaxrl.sharding import hosts
from jaxrl.training.job import EvaluationJob


@dataclasses.dataclass(frozen=True)
class Player:
    job: EvaluationJob
    settings: RolloutConfig
    step: PlainStep
    params: Params
    sizes: Callable[[Sequence[Sequence[int]]], SamplerSizes]
    """Of the sampler for some prompts."""
    keep_features: bool = False

    def __call__(self, rows: Sequence[Row], prompts: Sequence[Sequence[int]], key: PRNGKeyArray) -> Rollout:
        job, size = self.job, self.settings.group_size
        run = functools.partial(sample, self.step, key=key, stops=job.stops, keep_features=self.keep_features)
        if job.environments is None:
            return run(self.sizes(prompts), job.mesh, self.params, prompts)
        seeds = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(2**31, size=len(rows))
        own, dialogues = hosts.share(len(rows)), list[Dialogue]()
        each = [row for row in (rows[at] for at in own) for _ in range(size)], np.repeat(seeds[own], size).tolist()
        starting = job.environments.started(*each, self.settings.max_new_tokens)
        in_lockstep = job.device.is_cpu if job.config.run.deterministic is None else job.config.run.deterministic
        with contextlib.ExitStack() as stack:

            def begin() -> list[list[int]]:
                dialogues.extend(stack.enter_context(starting))
                return [_sendable(dialogue.opening) for dialogue in dialogues]

            def end() -> list[dict[str, Any]]:
                stack.close()
                return list(map(dataclasses.asdict, dialogues))

            openings = [opening for of_host in hosts.gather(begin) for opening in of_host]
            partners: list[Partner] = list(map(Elsewhere, openings))
            partners[own.start * size : own.stop * size], prompts = dialogues, openings[::size]
            rollout = run(
                self.sizes(prompts), job.mesh, self.params, prompts, partners=partners, in_lockstep=in_lockstep
            )
            outcomes = [Outcome(**fields) for of_host in hosts.gather(end) for fields in of_host]
        truncated = rollout.truncated | [outcome.truncated for outcome in outcomes]
        return dataclasses.replace(rollout, truncated=truncated, dialogues=of_objects(outcomes))


def _sendable(opening: list[int]) -> list[int]:
    if hosts.count() > 1 and shots_of([opening]):
        raise EpisodeError("An episode that opens with a picture cannot be played on several hosts. Use one host.")
    return opening


def are_lost(rollout: Rollout) -> np.ndarray:
    if rollout.dialogues is None:
        return np.zeros(len(rollout.length), bool)
    return np.array([dialogue.is_lost for dialogue in rollout.dialogues])


def last_replies(job: EvaluationJob, rollout: Rollout) -> list[str]:
    return job.encoder.decode(rollout.last_turns, job.stops.ids)


def episode_metrics(rollout: Rollout) -> dict[str, float]:
    """Returns the means of the environment's figures and of the sampler's choices, over the episodes that have them."""
    figures = [] if rollout.dialogues is None else [dialogue.metrics for dialogue in rollout.dialogues]
    for turns in () if rollout.turns is None else rollout.turns:
        flags = [name for name, values in (turns[0].choices or {}).items() if values.dtype == bool]
        figures.append({name: sum(turn.choices[name].sum() for turn in turns) for name in flags})
    names = sorted({name for metrics in figures for name in metrics})
    return {f"episode/{name}": float(np.mean([it[name] for it in figures if name in it])) for name in names}

"""A job's rollouts, for training and for evaluation: single turns, or episodes with its environment."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from jaxrl.data.rows import Row
from jaxrl.data.turns import of_objects
from jaxrl.models.tuning import Params
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.desk import Rollout
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sizes import SamplerSizes
from jaxrl.rollout.step import PlainStep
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
        each = [row for row in rows for _ in range(size)], np.repeat(seeds, size).tolist()
        with job.environments.started(*each, self.settings.max_new_tokens) as dialogues:
            prompts = [dialogue.opening for dialogue in dialogues[::size]]
            rollout = run(self.sizes(prompts), job.mesh, self.params, prompts, partners=dialogues)
        truncated = rollout.truncated | [dialogue.truncated for dialogue in dialogues]
        return dataclasses.replace(rollout, truncated=truncated, dialogues=of_objects(dialogues))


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

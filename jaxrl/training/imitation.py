"""Lessons from given text: supervised fine-tuning, and the pre-training loss beside any algorithm."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.data.completions import Completions
from jaxrl.data.examples import Example, stack
from jaxrl.data.prompts import PromptStream
from jaxrl.losses.advantages import Mask
from jaxrl.losses.aggregation import episode_weights
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.served import Served
from jaxrl.sharding.mesh import batch_shards
from jaxrl.training.job import Job
from jaxrl.training.minibatches import loss_weights
from jaxrl.training.networks import Networks
from jaxrl.training.objective import ImitationBatch, ImitationObjective
from jaxrl.training.passes import Passes, Term
from jaxrl.training.plan import example_workload, make_plan
from jaxrl.training.policy import Policy
from jaxrl.training.progress import Progress
from jaxrl.training.update import Lesson, Metrics, Update


class Replay(NamedTuple):
    """Examples as a network reads them."""

    passes: Passes
    completions: Completions
    mask: Mask
    """Their targets."""

    def term(self, weights: np.ndarray, prefix: str = "") -> Term:
        """Returns the cross-entropy of the targets, under a weight for each example."""
        mean = episode_weights(self.mask.sum(1))
        batch = ImitationBatch(self.mask, weights, mean)
        return Term(self.passes, ImitationObjective(prefix), self.completions, batch, mean > 0)


def replay(
    job: Job, networks: Networks, examples: Sequence[Example], survey: Sequence[Example], *, is_bare: bool = False
) -> Replay:
    """A bare policy is at temperature 1, and lacks the network's own losses, which belong to a step's first term."""
    workload, own = example_workload(examples, survey, len(examples)), networks.policy
    sizes = make_plan(job.config, networks, workload, job.mesh, job.device).update
    policy = Policy(Served(own.model), Sampling(), own.kernel) if is_bare else own
    return Replay(Passes(policy, sizes, job.mesh), *stack(examples, workload.completion_width))


def supervised_lesson(job: Job, progress: Progress, read: Callable[[Sequence[Example]], Replay]) -> Lesson:
    examples, position = job.stream.take(progress.data_position, job.config.rollout.prompts)
    text = read(examples.ids)
    term = text.term(loss_weights(job.config, text.mask, np.arange(len(text.mask)), batch_shards(job.mesh)))
    metrics: Metrics = {"data/dropped": examples.dropped, "data/tokens": int(text.mask.sum())}
    metrics |= {"data/skipped": examples.skipped} if job.config.vision.skip_unreadable else {}
    return Lesson([Update([term], has_tokens=True)], [], progress.advanced(position), metrics)


def with_pretraining(lesson: Lesson, job: Job, networks: Networks, stream: PromptStream[Example]) -> Lesson:
    """Adds to each of the policy's minibatches as many pre-training texts as it has rows."""
    config, position, updates = job.config, lesson.progress.pretrain_position, []
    for update in lesson.policy:
        examples, position = stream.take(position, config.minibatch_size)
        text = replay(job, networks, examples.ids, stream.survey.ids, is_bare=True)
        term = text.term(config.pretrain.coef * episode_weights(text.mask.sum(1)), "pretrain/")
        updates.append(update._replace(terms=[*update.terms, term]))
    progress = dataclasses.replace(lesson.progress, pretrain_position=position)
    return dataclasses.replace(lesson, policy=updates, progress=progress)

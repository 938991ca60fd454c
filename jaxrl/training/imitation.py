"""Lessons from given text: supervised fine-tuning, and the pre-training loss beside any algorithm."""

import dataclasses
from collections.abc import Callable

import numpy as np

from jaxrl.data.examples import Example, stack
from jaxrl.data.prompts import Prompts, PromptStream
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
from jaxrl.training.update import Lesson, Update


def supervised_lesson(job: Job, networks: Networks, progress: Progress) -> Lesson:
    examples, position = job.stream.take(progress.data_position, job.config.rollout.prompts)
    rows, shards = np.arange(len(examples.ids)), batch_shards(job.mesh)
    term = _term(job, networks, job.stream, examples, "", lambda mask: loss_weights(job.config, mask, rows, shards))
    update, metrics = (
        Update([term], has_tokens=True),
        {"data/dropped": examples.dropped, "data/tokens": int(term.batch.mask.sum())}
        | ({"data/skipped": examples.skipped} if job.config.vision.skip_unreadable else {}),
    )
    return Lesson([update], [], progress.advanced(position), dict(metrics))


def with_pretraining(lesson: Lesson, job: Job, networks: Networks, stream: PromptStream[Example]) -> Lesson:
    """Adds to each of the policy's minibatches as many pre-training texts as it has rows."""
    config, position, updates = job.config, lesson.progress.pretrain_position, []
    for update in lesson.policy:
        examples, position = stream.take(position, config.minibatch_size)
        term = _term(
            job,
            networks,
            stream,
            examples,
            "pretrain/",
            lambda mask: config.pretrain.coef * episode_weights(mask.sum(1)),
        )
        updates.append(update._replace(terms=[*update.terms, term]))
    progress = dataclasses.replace(lesson.progress, pretrain_position=position)
    return dataclasses.replace(lesson, policy=updates, progress=progress)


def _term(
    job: Job,
    networks: Networks,
    stream: PromptStream[Example],
    examples: Prompts[Example],
    prefix: str,
    weigh: Callable[[np.ndarray], np.ndarray],
) -> Term:
    """Returns the cross-entropy of the examples' targets at temperature 1, under the weights for their mask."""
    workload = example_workload(examples.ids, stream.survey.ids, len(examples.ids))
    sizes = make_plan(job.config, networks, workload, job.mesh, job.device).update
    # The network's own losses belong to the first term alone.
    policy = Policy(Served(networks.policy.model), Sampling(), networks.policy.kernel) if prefix else networks.policy
    passes = Passes(policy, sizes, job.mesh)
    completions, mask = stack(examples.ids, workload.completion_width)
    mean = episode_weights(mask.sum(1))
    return Term(passes, ImitationObjective(prefix), completions, ImitationBatch(mask, weigh(mask), mean), mean > 0)

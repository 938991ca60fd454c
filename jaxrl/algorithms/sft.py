"""Lessons from given text: supervised fine-tuning, and the pre-training loss beside any algorithm."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.minibatches import loss_weights
from jaxrl.algorithms.objective import SFTBatch, SFTObjective
from jaxrl.data.batch import Completions
from jaxrl.data.prompts import PromptStream
from jaxrl.data.sft import SFTExample, stack
from jaxrl.job.job import Job
from jaxrl.losses.advantages import Mask
from jaxrl.losses.aggregation import episode_weights
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.mesh import batch_shards
from jaxrl.workers.memory_plan import example_workload, plan_memory
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.policy import Policy
from jaxrl.workers.progress import Progress
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.update import Metrics, Minibatch, TrainBatch


class Replay(NamedTuple):
    """Examples as a network reads them."""

    runner: ModelRunner
    completions: Completions
    mask: Mask
    """Their targets."""

    def term(self, weights: np.ndarray, prefix: str = "") -> LossTerm:
        """Returns the cross-entropy of the targets, under a weight for each example."""
        mean = episode_weights(self.mask.sum(1))
        batch = SFTBatch(self.mask, weights, mean)
        return LossTerm(self.runner, SFTObjective(prefix), self.completions, batch, mean > 0)


def replay(
    job: Job,
    models: ModelSet,
    examples: Sequence[SFTExample],
    length_sample: Sequence[SFTExample],
    *,
    is_bare: bool = False,
) -> Replay:
    """A bare policy is at temperature 1, and lacks the network's own losses, which belong to a step's first term."""
    workload = example_workload(examples, length_sample, len(examples))
    own = models.policy
    sizes = plan_memory(job.config, models, workload, job.mesh, job.device).update
    policy = Policy(InferenceModel(own.model), SamplingParams(), own.kernel) if is_bare else own
    return Replay(ModelRunner(policy, sizes, job.mesh), *stack(examples, workload.completion_width))


def supervised_lesson(job: Job, progress: Progress, read: Callable[[Sequence[SFTExample]], Replay]) -> TrainBatch:
    examples, position = job.stream.take(progress.data_position, job.config.rollout.prompts)
    text = read(examples.ids)
    term = text.term(loss_weights(job.config, text.mask, np.arange(len(text.mask)), batch_shards(job.mesh)))
    metrics: Metrics = {"data/dropped": examples.dropped, "data/tokens": int(text.mask.sum())}
    metrics |= {"data/skipped": examples.skipped} if job.config.vision.skip_unreadable else {}
    return TrainBatch([Minibatch([term], has_tokens=True)], [], progress.advanced(position), metrics)


def with_pretraining(
    train_batch: TrainBatch, job: Job, models: ModelSet, stream: PromptStream[SFTExample]
) -> TrainBatch:
    """Adds to each of the policy's minibatches as many pre-training texts as it has rows."""
    config = job.config
    position = train_batch.progress.pretrain_position
    updates = []
    for update in train_batch.policy:
        examples, position = stream.take(position, config.minibatch_size)
        text = replay(job, models, examples.ids, stream.length_sample.ids, is_bare=True)
        term = text.term(config.pretrain.coef * episode_weights(text.mask.sum(1)), "pretrain/")
        updates.append(update._replace(terms=[*update.terms, term]))
    progress = dataclasses.replace(train_batch.progress, pretrain_position=position)
    return dataclasses.replace(train_batch, policy=updates, progress=progress)

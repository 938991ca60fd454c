"""Prepares steps on given text: supervised fine-tuning, and the pre-training loss beside any algorithm."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.minibatches import loss_weights
from jaxrl.algorithms.objective import SFTBatch, SFTObjective
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.sft import SFTExample, stack_examples
from jaxrl.job.job import Job
from jaxrl.losses.aggregation import episode_weights
from jaxrl.models.trainable import SplitParams
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.sharding.mesh import batch_shards
from jaxrl.workers.memory_plan import example_workload, plan_memory
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.policy import Policy
from jaxrl.workers.progress import RngStream
from jaxrl.workers.runner import LossTerm, ModelRunner
from jaxrl.workers.state import TrainState
from jaxrl.workers.update import Metrics, Minibatch, TrainBatch


class SFTAlgorithm(Algorithm):
    """Takes one optimiser step on the data's next examples."""

    def prepare(self, state: TrainState, stopwatch: Stopwatch) -> TrainBatch:
        job = self.job
        progress = state.progress
        examples, position = job.stream.take(progress.data_position, job.config.rollout.prompts)
        term = self.loss_term(state, examples.ids)
        minibatch = Minibatch([term], has_tokens=True)

        metrics: Metrics = {"data/dropped": examples.dropped, "data/tokens": self.tokens_in(term.rollout)}
        if job.config.vision.skip_unreadable:
            metrics["data/skipped"] = examples.skipped
        return TrainBatch(policy=[minibatch], critic=[], progress=progress.advanced(position), metrics=metrics)

    def loss_term(self, state: TrainState, examples: Sequence[Any]) -> LossTerm:
        job = self.job
        batch, runner = self.read(examples, state.progress.rng(RngStream.SHUFFLE))
        weights = loss_weights(job.config, batch.loss_mask, np.arange(len(batch.lengths)), batch_shards(job.mesh))
        return _cross_entropy(batch, runner, weights)

    def tokens_in(self, batch: RolloutBatch) -> int:
        return int(batch.loss_mask.sum())

    def totals(self, state: TrainState, weights: SplitParams, examples: Sequence[Any]) -> tuple[Metrics, int]:
        """Returns the sums of the validation metrics under `weights`, and how many things they are sums over."""
        job = self.job
        length_sample = job.stream.length_sample.ids
        batch, runner = sft_batch(job, self.models, examples, length_sample, rows=job.config.rollout.prompts)
        log_probs = runner.compute_outputs(weights, batch)()
        return {"loss": -float(log_probs.sum(where=batch.loss_mask))}, int(batch.loss_mask.sum())

    def read(self, examples: Sequence[SFTExample], rng: np.random.Generator) -> tuple[RolloutBatch, ModelRunner]:
        """Returns the examples as a batch, and a runner sized for it. MemGen draws its insertions from `rng`."""
        return sft_batch(self.job, self.models, examples, self.job.stream.length_sample.ids)


def sft_batch(
    job: Job,
    models: ModelSet,
    examples: Sequence[SFTExample],
    length_sample: Sequence[SFTExample],
    *,
    rows: int | None = None,
    is_bare: bool = False,
) -> tuple[RolloutBatch, ModelRunner]:
    """Returns the examples as a batch, and a runner sized for so many `rows` like those of `length_sample`.

    With `is_bare`, the policy runs at temperature 1 and without its auxiliary losses, which a minibatch's first term
    has already.
    """
    workload = example_workload(examples, length_sample, rows or len(examples))
    sizes = plan_memory(job.config, models, workload, job.mesh, job.device).update
    policy = models.policy
    if is_bare:
        policy = Policy(InferenceModel(policy.model), SamplingParams(), policy.kernel)
    return stack_examples(examples, workload.completion_width), ModelRunner(policy, sizes, job.mesh)


def with_pretraining(train_batch: TrainBatch, job: Job, models: ModelSet) -> TrainBatch:
    """Adds to each of the policy's minibatches as many pre-training texts as it has rows, if the job has any."""
    stream = job.pretrain_stream
    if stream is None:
        return train_batch
    position = train_batch.progress.pretrain_position
    minibatches = []
    for minibatch in train_batch.policy:
        examples, position = stream.take(position, job.config.minibatch_size)
        batch, runner = sft_batch(job, models, examples.ids, stream.length_sample.ids, is_bare=True)
        weights = job.config.pretrain.coef * episode_weights(batch.loss_mask.sum(1))
        term = _cross_entropy(batch, runner, weights, metric_prefix="pretrain/")
        minibatches.append(minibatch._replace(terms=[*minibatch.terms, term]))
    progress = dataclasses.replace(train_batch.progress, pretrain_position=position)
    return dataclasses.replace(train_batch, policy=minibatches, progress=progress)


def _cross_entropy(batch: RolloutBatch, runner: ModelRunner, weights: np.ndarray, metric_prefix: str = "") -> LossTerm:
    """Returns the loss on the batch's targets, under a weight for each example."""
    metric_weight = episode_weights(batch.loss_mask.sum(1))
    loss_inputs = SFTBatch(batch.loss_mask, weights, metric_weight)
    return LossTerm(runner, SFTObjective(metric_prefix), batch, loss_inputs, wanted=metric_weight > 0)

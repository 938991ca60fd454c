"""Takes one step of training, for every algorithm: an optimiser step on each minibatch of a `TrainBatch`."""

import dataclasses

import jax
import numpy as np

from jaxrl.algorithms.algorithm import Algorithm
from jaxrl.algorithms.preference import PreferenceAlgorithm
from jaxrl.algorithms.rl import RLAlgorithm
from jaxrl.algorithms.sft import SFTAlgorithm
from jaxrl.job.job import Job
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.progress import RngStream
from jaxrl.workers.reward_models.padding import with_padding
from jaxrl.workers.state import TrainState, with_synced_reference
from jaxrl.workers.update import Metrics, TrainBatch, compute_gradient, update_model


def make_algorithm(job: Job) -> Algorithm:
    """Returns the algorithm that the job's config names, with its models described but not yet read."""
    algorithm = job.config.algorithm
    models = job.with_loss_needs(ModelSet.open(job.config, job.device))
    if algorithm.trains_reward_model:
        models = dataclasses.replace(models, saved={"model": with_padding(models.saved["model"], job.encoder)})
    if algorithm.learns_pairs:
        return PreferenceAlgorithm(job, models)
    return SFTAlgorithm(job, models) if algorithm.is_supervised else RLAlgorithm(job, models)


def train_step(state: TrainState, batch: TrainBatch, job: Job) -> tuple[TrainState, Metrics]:
    """Updates the policy, then the critic, then the reference if that is due. The arrays of `state` are donated."""
    state = state.replace(progress=batch.progress, carried=batch.carried)
    metrics: Metrics = {}
    if batch.policy:
        state, metrics = _update_policy(state, batch, job)
    if batch.critic:
        state, critic_metrics = _update_critic(state, batch, job)
        metrics |= {f"critic/{name}": value for name, value in critic_metrics.items()}
    sync_every = job.config.algorithm.reference_sync_every
    if sync_every and state.step % sync_every == 0:
        state = with_synced_reference(state, job.config)
    return jax.block_until_ready(state), metrics


def _update_policy(state: TrainState, batch: TrainBatch, job: Job) -> tuple[TrainState, Metrics]:
    config = job.config
    progress = state.progress
    policy, metrics = update_model(
        state.policy,
        batch.policy,
        config=config.optimizer,
        mesh=job.mesh,
        offload=config.update.offload_optimizer,
        total_steps=job.schedule.total_steps(progress) - config.critic.warmup_steps,
        updates_done=progress.policy_updates,
        key=progress.key(RngStream.POLICY_DROPOUT),
        limits={"approx_kl": config.algorithm.early_stop_kl, "importance_ratio": config.algorithm.early_stop_ratio},
    )
    updates_done = progress.policy_updates + int(metrics["update/applied"])
    return state.replace(policy=policy, progress=dataclasses.replace(progress, policy_updates=updates_done)), metrics


def _update_critic(state: TrainState, batch: TrainBatch, job: Job) -> tuple[TrainState, Metrics]:
    assert state.critic
    progress = state.progress
    critic, metrics = update_model(
        state.critic,
        batch.critic,
        config=job.config.critic_optimizer,
        mesh=job.mesh,
        offload=job.config.update.offload_optimizer,
        total_steps=job.schedule.total_steps(progress),
        updates_done=progress.critic_updates,
        key=progress.key(RngStream.CRITIC_DROPOUT),
        limits={},
    )
    updates_done = progress.critic_updates + int(metrics["update/applied"])
    return state.replace(critic=critic, progress=dataclasses.replace(progress, critic_updates=updates_done)), metrics


def measure_loss(state: TrainState, batch: TrainBatch) -> Metrics:
    """Returns the mean metrics of the policy's minibatches, all at the present weights, which stay as they are."""
    key = batch.progress.key(RngStream.POLICY_DROPOUT)
    by_name: dict[str, list[float]] = {}
    for index, minibatch in enumerate(batch.policy):
        if minibatch.has_tokens:
            # The gradient is not kept, since the next one needs its room.
            metrics = compute_gradient(state.policy, minibatch.terms, jax.random.fold_in(key, index))[1]
            for name, value in metrics.items():
                by_name.setdefault(name, []).append(value)
    return {"loss": 0.0, "grad_norm": 0.0} | {name: float(np.mean(values)) for name, values in by_name.items()}

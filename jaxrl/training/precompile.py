"""Starts to compile a step's programs before the step comes to them."""

import functools

import numpy as np

from jaxrl.algorithms.advantages import Advantages, Signals
from jaxrl.algorithms.minibatches import policy_batches, value_batches
from jaxrl.algorithms.objective import PolicyBatch, PolicyObjective, ValueBatch, ValueObjective
from jaxrl.algorithms.rl import needs_old_log_probs
from jaxrl.config.sections import Config
from jaxrl.job.job import Job
from jaxrl.rollout.programs import engine_programs
from jaxrl.workers.memory_plan import MemoryPlan
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.progress import Progress
from jaxrl.workers.runner import ModelRunner, gradient_programs, output_programs, zeros_program


def compile_ahead(job: Job, models: ModelSet, plan: MemoryPlan) -> None:
    """Returns at once if that has been done. With an environment it cannot be: sizes follow from what is played."""
    config = job.config
    mesh = job.mesh
    if plan.sampler is None or config.environment.is_on:
        return
    engine_programs(models.policy.decode_step, plan.sampler, mesh)
    policy = ModelRunner(models.policy, plan.update, mesh)
    critic = ModelRunner(models.critic, plan.critic, mesh) if models.critic and plan.critic else None
    has_old_log_probs = needs_old_log_probs(config, models)
    if has_old_log_probs or config.algorithm.kl_coef:
        output_programs(policy)
    if models.teacher and plan.teacher:
        output_programs(ModelRunner(models.teacher, plan.teacher, mesh))
    if critic:
        output_programs(critic)
    policy_batch, value_batch = blank_batches(config, has_old_log_probs)
    gradient_programs(policy, PolicyObjective.of(config, job.custom_loss), policy_batch)
    zeros_program(policy)
    if critic:
        gradient_programs(critic, ValueObjective(config.critic.value_clip), value_batch)
        zeros_program(critic)


@functools.lru_cache(maxsize=8)
def blank_batches(config: Config, has_old_log_probs: bool) -> tuple[PolicyBatch, ValueBatch]:
    """Returns batches of one episode, with the fields and types of a step's own."""
    mask = np.ones((1, config.rollout.max_new_tokens), bool)
    zeros = np.zeros(mask.shape, np.float32)
    old = zeros if has_old_log_probs else None
    signals = Signals(zeros[:, 0], mask, mask[:, 0], old_log_probs=old, reference_log_probs=zeros)
    estimate = Advantages(mask, zeros, zeros, Progress.start(config), {})
    minibatches = [np.arange(1)]
    ((policy_batch, _),) = policy_batches(config, signals, estimate, (zeros, zeros), minibatches)
    ((value_batch, _),) = value_batches(config, zeros, estimate, minibatches)
    return policy_batch, value_batch

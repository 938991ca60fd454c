"""Starts to compile a step's programs before the step comes to them."""

import functools

import numpy as np

from jaxrl.algorithms.minibatches import policy_batches, value_batches
from jaxrl.algorithms.objective import PolicyBatch, PolicyObjective, ValueBatch, ValueObjective
from jaxrl.algorithms.rl import needs_old_log_probs
from jaxrl.config.sections import Config
from jaxrl.data.batch import RolloutBatch
from jaxrl.job.job import Job
from jaxrl.rollout.programs import engine_programs
from jaxrl.workers.memory_plan import MemoryPlan
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.runner import ModelRunner, gradient_programs, likeliest_programs, output_programs, zeros_program


def compile_ahead(job: Job, models: ModelSet, plan: MemoryPlan) -> None:
    """Starts to compile a step's programs, or returns at once if that has been done.

    With an environment it does nothing, since sizes then follow from the episodes.
    """
    config = job.config
    mesh = job.mesh
    if plan.engine is None or config.environment.is_on:
        return
    engine_programs(models.policy.decode_step, plan.engine, mesh)
    policy = ModelRunner(models.policy, plan.update, mesh)
    critic = ModelRunner(models.critic, plan.critic, mesh) if models.critic and plan.critic else None
    has_old_log_probs = needs_old_log_probs(config, models)
    if has_old_log_probs or models.has_reference(config):
        output_programs(policy)
    if models.teacher and plan.teacher:
        teacher = ModelRunner(models.teacher, plan.teacher, mesh)
        if k := models.policy.teacher_width:
            likeliest_programs(teacher, k)
        else:
            output_programs(teacher)
    if critic:
        output_programs(critic)
    policy_batch, value_batch = blank_batches(config, has_old_log_probs, models.loss_reads_reference)
    gradient_programs(policy, PolicyObjective.of(config, job.custom_loss), policy_batch)
    zeros_program(policy)
    if critic:
        gradient_programs(critic, ValueObjective(config.critic.value_clip), value_batch)
        zeros_program(critic)


@functools.lru_cache(maxsize=8)
def blank_batches(
    config: Config, has_old_log_probs: bool, loss_reads_reference: bool = False
) -> tuple[PolicyBatch, ValueBatch]:
    """Returns batches of one episode, with the fields and types of a step's own."""
    shape = 1, config.rollout.max_new_tokens
    zeros = np.zeros(shape, np.float32)
    batch = RolloutBatch(
        prompt_ids=[[0]],
        token_ids=np.zeros(shape, np.int32),
        lengths=np.array([shape[1]]),
        sampler_log_probs=zeros,
        entropy=zeros,
        old_log_probs=zeros if has_old_log_probs else None,
        policy_versions=np.zeros(shape, np.int32),
        ref_log_probs=zeros if loss_reads_reference or config.algorithm.kl_coef else None,
        values=zeros,
        loss_mask=np.ones(shape, bool),
        advantages=zeros,
        returns=zeros,
    )
    minibatches = [np.arange(1)]
    ((policy_batch, _),) = policy_batches(config, batch, config.algorithm.kl_coef, minibatches)
    ((value_batch, _),) = value_batches(config, batch, minibatches)
    return policy_batch, value_batch

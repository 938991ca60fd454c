"""Fills a config's automatic choices in, for the run's `config.yaml`."""

from jaxrl.config.sections import Config, with_values
from jaxrl.job.job import Job
from jaxrl.workers.memory_plan import MemoryPlan
from jaxrl.workers.model_set import ModelSet


def resolve_config(job: Job, models: ModelSet, plan: MemoryPlan) -> Config:
    model = models.policy.model
    config = with_values(
        job.config, "model", dtype=model.dtype, attention=models.policy.kernel, expert_kernel=model.expert_kernel
    )
    if plan.engine:
        cache_tokens = plan.engine.pages * plan.engine.page_size
        config = with_values(config, "rollout", slots=plan.engine.slots, cache_tokens=cache_tokens)
    config = with_values(config, "update", pack_tokens=plan.update.tokens, remat=plan.update.remat)
    return with_values(config, "mesh", **job.mesh.shape)

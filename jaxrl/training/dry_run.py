"""Implements `--dry-run`: checks a job and shows its data and memory plan, without reading weights or training."""

import math
from collections.abc import Callable

import jax

from jaxrl.config.checks import check_for_training, check_settings
from jaxrl.config.sections import Config
from jaxrl.data.datasets import DataSets
from jaxrl.errors import ConfigError
from jaxrl.job.job import Job
from jaxrl.models.decoder import parameter_count
from jaxrl.reporting import console
from jaxrl.sharding.devices import GIB, MEMORY_FRACTION, Device, prepare_runtime
from jaxrl.sharding.mesh import AXES, MeshConfig, make_abstract_mesh
from jaxrl.training.fitting import DEVICES, Changes, as_arguments, ways_to_fit, with_changes
from jaxrl.training.preview import show_data
from jaxrl.workers.memory_plan import MemoryPlan, check_plan, plan_memory, rollout_workload, usual_workload
from jaxrl.workers.model_set import ModelSet
from jaxrl.workers.update_sizes import Workload


def dry_run(
    config: Config,
    device_count: int | None = None,
    device_gib: float | None = None,
    sets: DataSets | None = None,
    open_models: Callable[[Device, Job], ModelSet] | None = None,
) -> None:
    """Plans for the devices at hand, or for `device_count` accelerators with `device_gib` of memory each.

    A job that does not fit is an error, which names settings with which it would. MemGen passes `open_models`, to
    plan for its own models.
    """
    check_for_training(config)
    prepare_runtime()
    mesh = make_abstract_mesh(config.mesh, device_count or config.mesh.devices_wanted(jax.device_count()))
    device = Device(int(MEMORY_FRACTION * device_gib * GIB), is_cpu=False) if device_gib else Device.local()
    models = ModelSet.open(config, device, weights=False)
    job = _checked_job(config, models.saved["model"].has_tokenizer, sets)
    if job is None:
        limit = config.data.max_prompt_tokens
        console.print_message(f"Without both data.train and a tokenizer, prompts are taken to be {limit} tokens long.")
    if open_models and job:
        models = open_models(device, job)
    if job:
        models = job.with_loss_needs(models)
    axes = ", ".join(f"{axis} {mesh.shape[axis]}" for axis in AXES)
    kind = "CPU" if device.is_cpu else "accelerator"
    console.print_message(f"The model has {parameter_count(models.policy.model.spec):,} parameters.")
    console.print_message(f"Plan for {mesh.size} {kind} device(s) ({axes}) in {models.policy.model.dtype}.")
    plan = plan_memory(config, models, _workload(config, job), mesh, device)
    check_plan(config, plan)
    _show(plan, device)

    def excess(changes: Changes) -> float:
        changed = with_changes(config, changes)
        try:
            check_settings(changed)
            changed_mesh = make_abstract_mesh(changed.mesh, changes.get(DEVICES, mesh.size))
            changed_models = models if open_models and job else ModelSet.open(changed, device, weights=False)
            changed_models = job.with_loss_needs(changed_models) if job else changed_models
            changed_plan = plan_memory(changed, changed_models, _workload(changed, job), changed_mesh, device)
            check_plan(changed, changed_plan)
        except ConfigError:
            return math.inf
        return changed_plan.excess(device)

    if plan.excess(device):
        raise ConfigError(_refusal(ways_to_fit(config, mesh.size, device.is_cpu, excess)))


def _refusal(ways: list[Changes]) -> str:
    if not ways:
        return "The job does not fit, even with lora.rank and shorter texts. Use a smaller model or larger devices."
    choices = "; or with ".join(f"`{as_arguments(way)}`" for way in ways)
    return f"The job does not fit. It would with {choices}."


def _checked_job(config: Config, has_tokenizer: bool, sets: DataSets | None) -> Job | None:
    """Checks and shows data and rewards, unless there is only a `config.json` to go by."""
    if config.data.train is None or not has_tokenizer:
        return None
    job = Job.open(config.model_copy(update={"mesh": MeshConfig()}), sets)
    show_data(job)
    return job


def _workload(config: Config, job: Job | None) -> Workload:
    """Returns the workload to plan for.

    Without a job's data, every prompt is as long as it may be.
    """
    if job:
        return usual_workload(config, job.stream.length_sample)
    limit = config.data.max_prompt_tokens
    workload = rollout_workload(config, limit, [range(limit)])
    if config.algorithm.is_supervised:
        width = workload.completion_width * (2 if config.algorithm.learns_pairs else 1)
        return workload._replace(prompts=config.minibatch_size, group_size=1, completion_width=width, is_sampled=False)
    return workload


def _show(plan: MemoryPlan, device: Device) -> None:
    rows = []
    held = sum(plan.always.values())
    for phase, parts in ({"always": plan.always} | plan.phases).items():
        lines = [[phase, name, f"{size / GIB:7.2f}", ""] for name, size in parts.items() if size]
        if lines:
            total = held if phase == "always" else held + sum(parts.values())
            lines[-1][-1] = f"{total / GIB:7.2f}"
            rows += lines
    console.show_table(["when", "what", "GiB a device", " in all"], rows)
    engine = plan.engine
    update = plan.update
    sampling = f"rollout.slots={engine.slots} rollout.cache_tokens={engine.pages * engine.page_size} " if engine else ""
    console.print_message(f"{sampling}update.pack_tokens={update.tokens} update.remat={str(update.remat).lower()}")
    verdict = "It does not fit." if plan.excess(device) else "It fits."
    console.print_message(f"Estimated peak: {plan.peak / GIB:.2f} of {device.memory / GIB:.2f} GiB usable. {verdict}")

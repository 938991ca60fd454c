"""`--dry-run`: checks a config and prints its memory plan, without reading weights or writing anything."""

import jax

from jaxrl.config.checks import check_for_training
from jaxrl.config.sections import Config
from jaxrl.data.prompts import survey
from jaxrl.models.decoder import Decoder
from jaxrl.reporting import console
from jaxrl.rollout.sizes import width_class
from jaxrl.sharding.devices import GIB, MEMORY_FRACTION, Device, prepare_runtime
from jaxrl.sharding.mesh import AXES, MeshConfig, make_abstract_mesh
from jaxrl.training.job import Job, open_model
from jaxrl.training.plan import SHRINK_THE_JOB, Plan, check_plan, make_plan
from jaxrl.weights.saved_model import SavedModel


def dry_run(config: Config, device_count: int | None = None, device_gib: float | None = None) -> None:
    """Plans for the devices at hand, or for `device_count` accelerators with `device_gib` of memory each."""
    check_for_training(config)
    prepare_runtime()
    mesh = make_abstract_mesh(config.mesh, device_count or config.mesh.devices_wanted(jax.device_count()))
    device = Device(int(MEMORY_FRACTION * device_gib * GIB), is_cpu=False) if device_gib else Device.at_hand()
    saved = open_model(config, weights=False)
    model = Decoder(saved.spec, device.compute_type(config.model.dtype))
    width = _prompt_width(config, saved)
    axes = ", ".join(f"{axis} {mesh.shape[axis]}" for axis in AXES)
    console.say(
        f"Plan for {mesh.size} {'CPU' if device.is_cpu else 'accelerator'} device(s) ({axes}) in {model.dtype}."
    )
    plan = make_plan(config, model, width, mesh, device)
    check_plan(config, plan)
    _show(plan, device)


def _prompt_width(config: Config, model: SavedModel) -> int:
    """Checks data and rewards too. Given only a `config.json`, it assumes the longest prompt that is allowed."""
    limit = config.data.max_prompt_tokens
    if config.data.train is None or not model.has_tokenizer:
        console.say(f"Without both data.train and a tokenizer, prompts are taken to be {limit} tokens long.")
        return width_class(limit, usual=limit)
    job = Job.open(config.model_copy(update={"mesh": MeshConfig()}))
    prompts = survey(job.train_rows, job.encoder, limit)
    console.say(
        f"{len(job.train_rows):,} prompts, of up to {prompts.longest} tokens; {prompts.dropped:,} dropped as too long."
    )
    return width_class(prompts.longest, usual=prompts.usual_longest(config.rollout.prompts))


def _show(plan: Plan, device: Device) -> None:
    phases = {"always": plan.always, "sampling": plan.while_sampling, "updating": plan.while_updating}
    rows = [
        [phase, name, f"{size / GIB:7.2f}"] for phase, parts in phases.items() for name, size in parts.items() if size
    ]
    console.show_table(["when", "what", "GiB a device"], rows)
    sampler, update = plan.sampler, plan.update
    console.say(
        f"rollout.slots={sampler.slots} rollout.cache_tokens={sampler.pages * sampler.page_size} "
        f"update.pack_tokens={update.shapes[0].tokens} update.remat={str(update.remat).lower()}"
    )
    verdict = "It fits." if plan.peak <= device.memory else f"It does not fit: {SHRINK_THE_JOB}."
    console.say(f"Estimated peak: {plan.peak / GIB:.2f} of {device.memory / GIB:.2f} GiB usable. {verdict}")

"""How a step uses each device's memory, worked out from shapes alone."""

import dataclasses
import functools

from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.rollout.sizes import SamplerSizes, choose_sizes, sampler_weight_bytes
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device, placed
from jaxrl.training.update_sizes import UpdateSizes, choose_update_sizes

SHRINK_THE_JOB = "use more devices, or lower rollout.max_new_tokens or data.max_prompt_tokens"


@dataclasses.dataclass(frozen=True)
class Plan:
    sampler: SamplerSizes
    update: UpdateSizes
    always: dict[str, int]
    """Bytes on each device, by what they hold."""
    while_sampling: dict[str, int]
    while_updating: dict[str, int]

    @property
    def peak(self) -> int:
        return sum(self.always.values()) + max(sum(self.while_sampling.values()), sum(self.while_updating.values()))

    @property
    def update_advice(self) -> str:
        """What to change if the update runs out of memory."""
        shape = self.update.shapes[0]
        ways = [f"lower update.pack_tokens from {shape.tokens}"] if shape.tokens >= shape.row + 8 else []
        ways += [] if self.update.remat else ["set update.remat=true"]
        return ", or ".join(ways or [SHRINK_THE_JOB])


# Every step asks for its plan, and the answer changes only with the prompt width.
@functools.lru_cache(maxsize=16)
def make_plan(config: Config, model: Decoder, prompt_width: int, mesh: AnyMesh, device: Device) -> Plan:
    shapes = parameter_shapes(model.spec)
    trained, computed = (bytes_per_device(placed(shapes, mesh, dtype)) for dtype in ("float32", model.dtype))
    always = {
        "weights": trained,
        "optimiser": 2 * trained,
        "cast weights": computed if model.dtype != "float32" else 0,
        "reference": computed if config.algorithm.kl_coef else 0,
    }
    sampling = {"gathered weights": sampler_weight_bytes(model, mesh) if mesh.shape["fsdp"] > 1 else 0}
    updating = {"gradient": trained + computed}

    resident = sum(always.values())
    sampler = choose_sizes(model, config.rollout, prompt_width, mesh, device, resident + sum(sampling.values()))
    update = choose_update_sizes(
        model, config.update, config.rollout, prompt_width, mesh, device, resident + sum(updating.values())
    )
    sampling |= {"cache": sampler.cache_bytes, "sampler's work": sampler.work_bytes}
    return Plan(sampler, update, always, sampling, updating | {"activations": update.work_bytes})


def check_plan(config: Config, plan: Plan) -> None:
    """For the start of a run. A longer prompt that turns up later widens its step's packs, rather than stop the run."""
    wanted, needed = config.update.pack_tokens, plan.update.shapes[0].row
    if wanted is not None and wanted < needed:
        raise ConfigError(
            f"update.pack_tokens is {wanted}, but one prompt and completion can take {needed} tokens. "
            "Raise it, or lower rollout.max_new_tokens or data.max_prompt_tokens."
        )

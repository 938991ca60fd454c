"""How a step uses each device's memory, worked out from shapes alone."""

import dataclasses

from jaxrl.config.sections import Config
from jaxrl.models.decoder import Decoder, parameter_shapes
from jaxrl.rollout.sizes import SamplerSizes, choose_sizes, sampler_weight_bytes
from jaxrl.sharding.devices import Device
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import bytes_per_device, placed
from jaxrl.training.update_sizes import UpdateSizes, choose_update_sizes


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


def make_plan(config: Config, model: Decoder, prompt_width: int, mesh: AnyMesh, device: Device) -> Plan:
    shapes = parameter_shapes(model.spec)
    trained, computed = (bytes_per_device(placed(shapes, mesh, dtype)) for dtype in ("float32", model.dtype))
    always = {"weights": trained, "optimiser": 2 * trained, "reference": computed if config.algorithm.kl_coef else 0}
    is_cast = model.dtype != "float32"
    sampling = {"sampler's weights": sampler_weight_bytes(model, mesh) if is_cast or mesh.shape["fsdp"] > 1 else 0}
    updating = {"gradient": trained + computed, "cast weights": computed if is_cast else 0}

    resident = sum(always.values())
    sampler = choose_sizes(model, config.rollout, prompt_width, mesh, device, resident + sum(sampling.values()))
    update = choose_update_sizes(
        model, config.update, config.rollout, prompt_width, mesh, device, resident + sum(updating.values())
    )
    sampling |= {"cache": sampler.cache_bytes, "sampler's work": sampler.work_bytes}
    return Plan(sampler, update, always, sampling, updating | {"activations": update.work_bytes})

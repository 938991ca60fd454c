"""Builds the four-axis device mesh. One device is the 1x1x1x1 mesh."""

import math
from collections.abc import Sequence

import jax
import numpy as np
import pydantic
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxrl.errors import ConfigError
from jaxrl.settings import BaseConfig

AXES = ("data", "fsdp", "tensor", "expert")
BATCH_AXES = ("data", "fsdp", "expert")
_AXIS_TYPES = (AxisType.Auto,) * len(AXES)

AnyMesh = Mesh | AbstractMesh


class MeshConfig(BaseConfig):
    """How many devices lie along each axis. One axis may be -1, and takes the devices that remain.

    Only `tensor` and `expert` split the sampler's weights, and frozen ones. In float32 the mesh does not change the
    samples or the gradient, rounding aside.
    """

    data: int = 1
    """Splits the batch; every device holds whole weights."""
    fsdp: int = -1
    """Splits the batch, and also the weights and optimiser state."""
    tensor: int = 1
    """Splits attention heads, MLP columns and the vocabulary, in the sampler too."""
    expert: int = 1
    """Splits the batch, the stored weights, and the experts of a mixture-of-experts model, in the sampler too."""

    @pydantic.field_validator(*AXES)
    @classmethod
    def _check_size(cls, size: int) -> int:
        if size < 1 and size != -1:
            raise ValueError("it should be at least 1, or -1 for the remaining devices")
        return size

    def devices_wanted(self, available: int) -> int:
        """Returns how many devices the sizes call for. With an axis of -1, that is all `available` if they fit."""
        sizes = [getattr(self, axis) for axis in AXES]
        fixed = abs(math.prod(sizes))
        return available if -1 in sizes and available % fixed == 0 else fixed


def mesh_shape(config: MeshConfig, device_count: int) -> tuple[int, ...]:
    """Returns the size of each axis, with -1 filled in."""
    sizes = [getattr(config, axis) for axis in AXES]
    open_axes = [f"mesh.{axis}" for axis, size in zip(AXES, sizes, strict=True) if size == -1]
    if len(open_axes) > 1:
        raise ConfigError(f"{' and '.join(open_axes)} are each -1; only one axis can take the remaining devices.")
    fixed = math.prod(size for size in sizes if size != -1)
    shape = tuple(device_count // fixed if size == -1 else size for size in sizes)
    if math.prod(shape) != device_count:
        settings = ", ".join(f"mesh.{axis}={size}" for axis, size in zip(AXES, sizes, strict=True))
        needed = f"a multiple of {fixed}" if open_axes else fixed
        raise ConfigError(
            f"The mesh ({settings}) needs {needed} devices, but JAX sees {device_count}. "
            "Change the sizes so that they multiply to that number."
        )
    return shape


def make_mesh(config: MeshConfig, devices: Sequence[jax.Device] | None = None) -> Mesh:
    devices = jax.devices() if devices is None else devices
    shape = mesh_shape(config, len(devices))
    if len({getattr(device, "slice_index", 0) for device in devices}) == 1:
        return jax.make_mesh(shape, AXES, _AXIS_TYPES, devices=devices)
    # JAX refuses devices with a slower network between some of them, such as GPUs in several machines.
    # In this order, only the outer axes cross it.
    in_order = sorted(devices, key=lambda device: (device.slice_index, device.process_index, device.id))
    return Mesh(np.reshape(in_order, shape), AXES, _AXIS_TYPES)


def make_abstract_mesh(config: MeshConfig, device_count: int) -> AbstractMesh:
    """Returns a mesh of devices that need not be present."""
    return AbstractMesh(mesh_shape(config, device_count), AXES, _AXIS_TYPES)


def batch_shards(mesh: AnyMesh) -> int:
    """Returns the number of parts into which a batch is split."""
    return math.prod(mesh.shape[axis] for axis in BATCH_AXES)

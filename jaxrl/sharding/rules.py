"""Says, in one table, how each array is split over the mesh."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl.sharding.mesh import AXES, BATCH_AXES, AnyMesh

# Matched against the end of a pytree path, so the optimiser's moments follow their parameters.
# Matrices are [out, in]. Whatever matches no rule (norms, routers, dense adapters, counters) is held whole.
_STORAGE = ("fsdp", "expert")
PARAMETER_RULES = (
    (r"experts/(gate|up)/weight(/codes|/scales)?", P("expert", "tensor", "fsdp")),
    (r"experts/down/weight(/codes|/scales)?", P("expert", "fsdp", "tensor")),
    (r"experts/(gate|up)/bias", P("expert", "tensor")),
    (r"experts/down/bias", P("expert")),
    (r"experts/gate_up/adapter/a", P("expert", None, "fsdp")),
    (r"experts/(gate|up)/adapter/b", P("expert", "tensor", "fsdp")),
    (r"experts/down/adapter/a", P("expert", "fsdp", "tensor")),
    (r"experts/down/adapter/b", P("expert", "fsdp")),
    (r"(embed|head|query|key|value|qkv|qkvz|z|gate|up|gate_up|merge)/weight(/codes|/scales)?", P("tensor", _STORAGE)),
    (r"per_layer/table", P("tensor", _STORAGE)),
    (r"(output|down)/weight(/codes|/scales)?", P(_STORAGE, "tensor")),
    (r"(query|key|value|qkv|gate|up)/bias", P("tensor")),
)
BATCH = P(BATCH_AXES)  # [packs or shards, ...]
HEADS = P(BATCH_AXES, None, "tensor")  # [packs, tokens, heads, dim]
COLUMNS = P(BATCH_AXES, None, "tensor")  # [packs, tokens, MLP columns or vocab]
CACHE = P(BATCH_AXES, "tensor")  # [shards, kv_heads, ...]
GATHERED_TABLE = P("tensor")  # [vocab, hidden], the embedding or head while in use
TABLE_BY_SHARD = P(BATCH_AXES, "tensor")  # [shards, vocab, hidden], each shard's part of its gradient


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def fit(spec: P, shape: tuple[int, ...], mesh: AnyMesh) -> P:
    """Adapts `spec` to an array's shape.

    It leaves a dimension whole where its devices do not divide it, and leaves out axes that are split already.
    """

    def fitted(axes: str | tuple[str, ...] | None, size: int) -> tuple[str, ...] | None:
        unsplit = tuple(axis for axis in axis_names(axes) if axis not in mesh.abstract_mesh.manual_axes)
        return unsplit if unsplit and size % math.prod(mesh.shape[axis] for axis in unsplit) == 0 else None

    return P(*map(fitted, spec, shape))


def axis_names(entry: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Returns the mesh axes in one entry of a spec."""
    return (entry,) if isinstance(entry, str) else entry or ()


def device_count(axes: Iterable[str]) -> int:
    """Counts the devices along those `axes` of the current mesh that are not yet split."""
    mesh = jax.sharding.get_abstract_mesh()
    return 1 if mesh.empty else math.prod(mesh.shape[axis] for axis in axes if axis not in mesh.manual_axes)


def per_device(function: Callable[..., Any], in_specs: Any, out_specs: Any, axes: Iterable[str] = AXES) -> Any:
    """Wraps `function` to run separately on each device's shards, along those `axes` that are not yet split."""
    mesh = jax.sharding.get_abstract_mesh()
    unsplit = set(axes) - set(mesh.manual_axes)
    if mesh.size == 1 or not unsplit:
        return function
    return jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=unsplit, check_vma=False)


def parameter_shardings(tree: Any, mesh: AnyMesh, *, for_sampling: bool = False) -> Any:
    """Returns a sharding for each leaf of parameters, gradients or optimiser state.

    The sampler's copy is split only as it is computed with: in other shards, it would be gathered at every token.
    """

    def sharding(path: jax.tree_util.KeyPath, leaf: Any) -> NamedSharding:
        name = path_name(path)
        spec = next((spec for pattern, spec in PARAMETER_RULES if re.search(f"(^|/){pattern}$", name)), P())
        if for_sampling:
            spec = P(*(None if axis in ("fsdp", _STORAGE) else axis for axis in spec))
        return NamedSharding(mesh, fit(spec, leaf.shape, mesh))

    return jax.tree.map_with_path(sharding, tree)


def placed(shapes: Any, mesh: AnyMesh, dtype: Any = None, *, for_sampling: bool = False) -> Any:
    """Returns the shapes of parameters or optimiser state with their shardings, and in `dtype` if one is given."""
    return jax.tree.map(
        lambda leaf, sharding: jax.ShapeDtypeStruct(leaf.shape, dtype or leaf.dtype, sharding=sharding),
        shapes,
        parameter_shardings(shapes, mesh, for_sampling=for_sampling),
    )


def gathered_along(shapes: Any, axes: Sequence[str]) -> Any:
    """Returns placed shapes as they are when each device along `axes` holds a whole copy."""
    return jax.tree.map(lambda leaf: _with_spec(leaf, leaf.shape, _without(leaf.sharding.spec, axes)), shapes)


def stacked_along(shapes: Any, axes: Sequence[str]) -> Any:
    """Returns placed shapes with a new first dimension, in which each device along `axes` has an array of its own."""

    def stacked(leaf: Any) -> jax.ShapeDtypeStruct:
        count = math.prod(leaf.sharding.mesh.shape[axis] for axis in axes)
        return _with_spec(leaf, (count, *leaf.shape), P(tuple(axes), *_without(leaf.sharding.spec, axes)))

    return jax.tree.map(stacked, shapes)


def _without(spec: P, axes: Sequence[str]) -> P:
    entries = []
    for entry in spec:
        remaining = tuple(axis for axis in axis_names(entry) if axis not in axes)
        entries.append(remaining or None)
    return P(*entries)


def _with_spec(leaf: Any, shape: tuple[int, ...], spec: P) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=NamedSharding(leaf.sharding.mesh, spec))


def shardings_of(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sharding, shapes)


def constrain(array: jax.Array, spec: P) -> jax.Array:
    """Pins an intermediate value to `spec` on the mesh of `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return array if mesh.empty else jax.lax.with_sharding_constraint(array, fit(spec, array.shape, mesh))


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)

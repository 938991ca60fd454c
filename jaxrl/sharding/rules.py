"""The one table that says how each array is split over the mesh."""

import math
import re
from typing import Any

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxrl.sharding.mesh import BATCH_AXES, AnyMesh

# Matched against the end of a pytree path, so the optimiser's moments follow their parameters.
# Matrices are [out, in]. Whatever matches no rule (norms, output biases, routers, adapters, counters) is held whole.
_STORAGE = ("fsdp", "expert")
PARAMETER_RULES = (
    (r"experts/(gate|up)/weight(/codes|/scales)?", P("expert", "tensor", "fsdp")),
    (r"experts/down/weight(/codes|/scales)?", P("expert", "fsdp", "tensor")),
    (r"(embed|head|query|key|value|qkv|gate|up|merge)/weight(/codes|/scales)?", P("tensor", _STORAGE)),
    (r"(output|down)/weight(/codes|/scales)?", P(_STORAGE, "tensor")),
    (r"(query|key|value|qkv|gate|up)/bias", P("tensor")),
)
BATCH = P(BATCH_AXES)  # [packs or shards, ...]
HEADS = P(BATCH_AXES, None, "tensor")  # [packs, tokens, heads, dim]
COLUMNS = P(BATCH_AXES, None, "tensor")  # [packs, tokens, MLP columns or vocab]
CACHE = P(BATCH_AXES, "tensor")  # [shards, kv_heads, ...]
GATHERED_TABLE = P("tensor")  # [vocab, hidden], the embedding or head while in use


def path_name(path: jax.tree_util.KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def fit(spec: P, shape: tuple[int, ...], mesh: AnyMesh) -> P:
    """Leaves a dimension whole where its devices do not divide it."""

    def parts(axes: str | tuple[str, ...] | None) -> int:
        return math.prod(mesh.shape[axis] for axis in ((axes,) if isinstance(axes, str) else axes or ()))

    return P(*(axes if size % parts(axes) == 0 else None for axes, size in zip(spec, shape, strict=False)))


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


def constrain(array: jax.Array, spec: P) -> jax.Array:
    """Pins an intermediate value to `spec` on the mesh of `jax.set_mesh`, if there is one."""
    mesh = jax.sharding.get_abstract_mesh()
    return array if mesh.empty else jax.lax.with_sharding_constraint(array, fit(spec, array.shape, mesh))


def bytes_per_device(tree: Any) -> int:
    leaves = jax.tree.leaves(tree)
    return sum(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)

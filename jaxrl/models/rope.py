"""Rotary position embeddings."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl.models.spec import RopeSpec


@struct.dataclass
class Rotation:
    """The turn of each token's channels, computed once for all layers."""

    cos: Float[Array, "packs tokens 1 pairs"]
    sin: Float[Array, "packs tokens 1 pairs"]
    adjacent_pairs: bool = struct.field(pytree_node=False)

    @classmethod
    def at(cls, positions: Int[Array, "packs tokens"], spec: RopeSpec) -> "Rotation":
        angles = positions[..., None, None].astype(jnp.float32) * jnp.asarray(spec.frequencies, jnp.float32)
        return cls(jnp.cos(angles) * spec.amplitude, jnp.sin(angles) * spec.amplitude, spec.adjacent_pairs)

    def __call__(self, heads: Float[Array, "packs tokens heads dim"]) -> Float[Array, "packs tokens heads dim"]:
        axis, pairs = (-1, (-1, 2)) if self.adjacent_pairs else (-2, (2, -1))
        a, b = jnp.unstack(heads.reshape(*heads.shape[:-1], *pairs), axis=axis)
        turned = jnp.stack([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=axis)
        return turned.reshape(heads.shape).astype(heads.dtype)

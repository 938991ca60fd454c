"""Describes and applies rotary position embeddings (RoPE)."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Float, Int

from jaxrl.errors import DataError
from jaxrl.kernels.matmul import materialised


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeSpec:
    frequencies: tuple[float, ...]
    """Radians per position for each pair of channels, after any scaling. Further channels are not rotated."""
    amplitude: float = 1.0
    """The factor on both cosine and sine (YaRN)."""
    adjacent_pairs: bool = False
    """Whether channels pair up as (2j, 2j + 1) instead of (j, j + half)."""
    axes: tuple[int, ...] = ()
    """The coordinate that rotates each pair of channels, where a position has several (multimodal RoPE)."""
    query_growth: float = 0.0
    """The β of 1 + β ln(1 + ⌊position / `growth_period`⌋), which multiplies the rotated queries (Ministral 3)."""
    growth_period: int = 1
    max_length: int | None = None
    """The longest sequence that these frequencies are for, if the model has others for longer ones (LongRoPE)."""

    def check_length(self, tokens: int, what: str) -> None:
        """Raises if a sequence of this many tokens would need other frequencies. `what` names it in the error."""
        if self.max_length and tokens > self.max_length:
            raise DataError(
                f"{what} can be {tokens} tokens long, but longrope scaling changes this model's frequencies after "
                f"{self.max_length}. Use fewer tokens, or set short_factor to long_factor in its config.json."
            )


class RotaryEmbedding(struct.PyTreeNode):
    """The rotation of each token's channels, computed once for all layers.

    A pair of channels (a, b) becomes (a cos - b sin, b cos + a sin).
    """

    cos: Float[Array, "packs tokens 1 dim"]
    signed_sin: Float[Array, "packs tokens 1 dim"]
    query_scale: Float[Array, "packs tokens 1 1"] | None
    adjacent_pairs: bool = struct.field(pytree_node=False)

    @classmethod
    def at(cls, positions: Int[Array, "packs tokens *axes"], spec: RopeSpec) -> "RotaryEmbedding":
        """Computes the rotation at these positions, which have an axis of coordinates in multimodal RoPE."""

        def by_channel(by_pair: np.ndarray) -> np.ndarray:
            return (by_pair.T if spec.adjacent_pairs else by_pair).ravel()

        if positions.ndim == 2:
            channel_positions = positions[..., None]
        else:
            channel_positions = positions[..., by_channel(np.tile(spec.axes, (2, 1)))]
        signed_frequencies = by_channel(np.outer([-1, 1], spec.frequencies).astype(np.float32))
        angles = channel_positions[:, :, None].astype(jnp.float32) * signed_frequencies
        query_scale = None
        if spec.query_growth:
            periods = positions[:, :, None, None] // spec.growth_period
            query_scale = 1 + spec.query_growth * jnp.log1p(jnp.maximum(periods, 0))
        cos = materialised(jnp.cos(angles) * spec.amplitude)
        signed_sin = materialised(jnp.sin(angles) * spec.amplitude)
        return cls(cos, signed_sin, query_scale, spec.adjacent_pairs)

    def queries(self, heads: Float[Array, "packs tokens heads dim"]) -> Float[Array, "packs tokens heads dim"]:
        """Rotates queries, and scales them if the model does so by position."""
        rotated = self(heads)
        return rotated if self.query_scale is None else (rotated * self.query_scale).astype(heads.dtype)

    def __call__(self, heads: Float[Array, "packs tokens heads dim"]) -> Float[Array, "packs tokens heads dim"]:
        width = self.cos.shape[-1]
        if width < heads.shape[-1]:
            return jnp.concatenate([self(heads[..., :width]), heads[..., width:]], axis=-1)
        pair_axis, pair_shape = (-1, (-1, 2)) if self.adjacent_pairs else (-2, (2, -1))
        swapped = jnp.flip(heads.reshape(*heads.shape[:-1], *pair_shape), pair_axis).reshape(heads.shape)
        return (heads * self.cos + swapped * self.signed_sin).astype(heads.dtype)

"""Defines the self-attention layer, which computes in the type of its input, and the interface of its backends."""

from typing import Any, ClassVar, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxrl.models.layers.gated_delta import Recurrence
from jaxrl.models.layers.linear import Hidden, Linear, apply_projections
from jaxrl.models.layers.norm import RMSNorm, rms_normed
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.rules import HEADS, constrain


class AttentionBackend(Protocol):
    """A pytree that computes attention, and knows which tokens see which.

    Nothing else in a model knows where one sequence ends and the next begins.
    """

    is_decoding: ClassVar[bool]

    def __call__(
        self, query: Array, key: Array, value: Array, cache: Any, window: int | None, sinks: Array | None = None
    ) -> tuple[Array, Any]:
        """Takes and returns `[packs, tokens, heads, dim]`, and also returns the layer's new cache."""

    def over_cache(self, query: Array, cache: Any, window: int | None, sinks: Array | None = None) -> Array:
        """Attends to the keys and values in the new cache of an earlier layer."""

    def recurrence(self) -> Recurrence:
        """Returns the backend of a gated delta net, for the same tokens."""


class SelfAttention(nn.Module):
    spec: LayerSpec

    @nn.compact
    def __call__(
        self, hidden: Hidden, rotate: RotaryEmbedding, attend: AttentionBackend, cache: Any
    ) -> tuple[Hidden, Any]:
        """Returns the output and the new cache. A layer that reuses keys is given the cache that has them."""
        spec = self.spec
        query, *own = self._project(hidden)
        if spec.gated_attention:
            query, gate = jnp.split(query, 2, axis=-1)
        query = self._normed(query, "query_norm")
        if spec.has_rope:
            query = rotate.queries(query)
        if spec.score_scale is not None:
            # Every kernel divides the scores by the root of the head size.
            query = (query * jnp.float32(spec.score_scale * spec.head_size**0.5)).astype(query.dtype)
        sinks = self.param("sinks", nn.initializers.zeros, (spec.heads,)) if spec.has_sinks else None

        if spec.reuses_keys:
            attended = attend.over_cache(query, cache, spec.window, sinks)
        else:
            key = self._normed(own[0], "key_norm")
            if spec.has_rope:
                key = rotate(key)
            value = own[-1]
            if spec.value_norm:
                value = rms_normed(value, spec.norm_eps).astype(value.dtype)
            attended, cache = attend(query, key, value, cache, spec.window, sinks)
        if spec.gated_attention:
            attended *= nn.sigmoid(gate)
        output = Linear(spec.hidden_size, spec.output_bias, name="output")(jax.lax.collapse(attended, 2))
        return output, cache

    @nn.nowrap
    def _project(self, hidden: Hidden) -> list[Array]:
        """Returns the queries, and the keys and values if they have projections, as `[packs, tokens, heads, dim]`."""
        spec = self.spec
        shapes = [(spec.heads, spec.head_size * (2 if spec.gated_attention else 1))]
        if not spec.reuses_keys:
            shapes += [(spec.kv_heads, spec.head_size)] * (1 if spec.values_from_keys else 2)
        widths = [heads * size for heads, size in shapes]
        projected = apply_projections(self, "qkv", widths, spec.qkv_bias, hidden, is_fused=spec.fused_projections)
        by_head = (part.reshape(*hidden.shape[:2], *shape) for part, shape in zip(projected, shapes, strict=True))
        return [constrain(part, HEADS) for part in by_head]

    @nn.nowrap
    def _normed(self, heads: Array, name: str) -> Array:
        spec = self.spec
        if not spec.qk_norm:
            return heads
        norm = RMSNorm(spec.norm_eps, spec.zero_centred_norms, name=name)
        if not spec.qk_norm_spans_heads:
            return norm(heads)
        return constrain(norm(jax.lax.collapse(heads, 2)).reshape(heads.shape), HEADS)

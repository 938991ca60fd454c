"""Defines the self-attention layer, which computes in the type of its input, and the interface of its backends."""

from typing import Any, Protocol

import flax.linen as nn
import jax
from jaxtyping import Array

from jaxrl.models.layers.linear import Hidden, Linear, apply_projections
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.rules import HEADS, constrain


class AttentionBackend(Protocol):
    """A pytree that computes attention, and knows which tokens see which.

    Nothing else in a model knows where one sequence ends and the next begins.
    """

    def __call__(self, query: Array, key: Array, value: Array, cache: Any, window: int | None) -> tuple[Array, Any]:
        """Takes and returns `[packs, tokens, heads, dim]`, and also returns the layer's new cache."""


class SelfAttention(nn.Module):
    spec: LayerSpec

    @nn.compact
    def __call__(
        self, hidden: Hidden, rotate: RotaryEmbedding, attend: AttentionBackend, cache: Any
    ) -> tuple[Hidden, Any]:
        spec = self.spec

        widths = [count * spec.head_size for count in (spec.heads, spec.kv_heads, spec.kv_heads)]
        projected = apply_projections(self, "qkv", widths, spec.qkv_bias, hidden, is_fused=spec.fused_projections)
        by_head = (*hidden.shape[:2], -1, spec.head_size)
        query, key, value = (constrain(part.reshape(by_head), HEADS) for part in projected)
        if spec.qk_norm:
            query = self._normed(query, "query_norm")
            key = self._normed(key, "key_norm")
        if spec.has_rope:
            query = rotate.queries(query)
            key = rotate(key)
        attended, cache = attend(query, key, value, cache, spec.window)
        output = Linear(spec.hidden_size, spec.output_bias, name="output")(jax.lax.collapse(attended, 2))
        return output, cache

    @nn.nowrap
    def _normed(self, heads: Array, name: str) -> Array:
        norm = RMSNorm(self.spec.norm_eps, name=name)
        if not self.spec.qk_norm_spans_heads:
            return norm(heads)
        return constrain(norm(jax.lax.collapse(heads, 2)).reshape(heads.shape), HEADS)

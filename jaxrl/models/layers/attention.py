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
        projected = apply_projections(self, "qkv", widths, spec.qkv_bias, hidden)
        by_head = (*hidden.shape[:2], -1, spec.head_size)
        query, key, value = (constrain(part.reshape(by_head), HEADS) for part in projected)
        if spec.qk_norm:
            query = RMSNorm(spec.norm_eps, name="query_norm")(query)
            key = RMSNorm(spec.norm_eps, name="key_norm")(key)
        attended, cache = attend(rotate(query), rotate(key), value, cache, spec.window)
        output = Linear(spec.hidden_size, spec.output_bias, name="output")(jax.lax.collapse(attended, 2))
        return output, cache

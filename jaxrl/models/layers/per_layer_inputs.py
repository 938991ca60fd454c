"""Defines Gemma 4's per-layer embeddings, which give each decoder layer a small input of its own."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.models.layers.linear import Hidden, Linear, matrix_init
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.spec import PerLayerInputSpec
from jaxrl.sharding.rules import BATCH, GATHERED_TABLE, constrain


def scaled_rows(table: Array, ids: Int[Array, "packs tokens"], scale: float, dtype: str | jnp.dtype) -> Hidden:
    """Looks up embeddings. The scale is rounded to `dtype` too, as it was when the model was trained."""
    rows = constrain(table, GATHERED_TABLE)[ids].astype(dtype)
    return constrain(rows * jnp.asarray(scale, dtype), BATCH)


class PerLayerInputs(nn.Module):
    """Mixes a token's row of a second table with a projection of its ordinary embedding."""

    spec: PerLayerInputSpec
    layers: int
    norm_eps: float

    @nn.compact
    def __call__(self, embeddings: Hidden, ids: Int[Array, "packs tokens"]) -> list[Array]:
        spec = self.spec
        width = self.layers * spec.size
        by_layer = (*ids.shape, self.layers, spec.size)
        table = self.param("table", matrix_init, (spec.vocab_size, width))
        looked_up = scaled_rows(table, ids, spec.size**0.5, embeddings.dtype).reshape(by_layer)
        projected = Linear(width, name="projection")(embeddings) * embeddings.shape[-1] ** -0.5
        normed = RMSNorm(self.norm_eps, name="norm")(projected.reshape(by_layer))
        return list(jnp.unstack((normed + looked_up) * 2**-0.5, axis=2))

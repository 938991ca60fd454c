"""Defines the linear projections that all layers are built from. Each computes in the type of its input."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import project
from jaxrl.kernels.quantised import Quantised, project_quantised
from jaxrl.models.lora import adapt

Hidden = Float[Array, "packs tokens hidden"]
matrix_init = nn.initializers.normal(0.02)
# Projections of one input, which some families, and the sampler, hold as one matrix.
FUSED = {"qkv": ("query", "key", "value"), "gate_up": ("gate", "up")}


class Linear(nn.Module):
    """A projection whose weight is `[out, in]`, as in Hugging Face files. It may be quantised, and have an adapter."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        params = self.variables.get("params", {})
        if isinstance(params.get("weight"), Quantised):
            outputs = project_quantised(inputs, params["weight"])
        else:
            weight = self.param("weight", matrix_init, (self.features, inputs.shape[-1]))
            outputs = project(inputs, weight.astype(inputs.dtype), inputs.dtype)
        if "adapter" in params:
            outputs += adapt(inputs, params["adapter"])
        if self.use_bias:
            outputs += self.param("bias", nn.initializers.zeros, (self.features,)).astype(inputs.dtype)
        return outputs


def apply_projections(
    parent: nn.Module, fused: str, widths: list[int], use_bias: bool, inputs: Array, *, is_fused: bool
) -> list[Array]:
    """Applies as many projections of `FUSED[fused]` as there are `widths`, in one product if they are stacked."""
    if is_fused or parent.has_variable("params", fused):
        outputs = Linear(sum(widths), use_bias, name=fused)(inputs)
        return jnp.split(outputs, np.cumsum(widths[:-1]), axis=-1)
    return [Linear(width, use_bias, name=name)(inputs) for name, width in zip(FUSED[fused], widths, strict=False)]

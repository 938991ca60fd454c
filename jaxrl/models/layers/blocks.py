"""The parts of a decoder layer. Each computes in the type of its input."""

import functools
from typing import Any, Protocol

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from jaxrl.kernels.matmul import project
from jaxrl.kernels.quantised import Quantised, project_quantised
from jaxrl.models.lora import adapt
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec
from jaxrl.sharding.rules import COLUMNS, HEADS, constrain

Hidden = Float[Array, "packs tokens hidden"]
matrix_init = nn.initializers.normal(0.02)
# Projections of one input, which the sampler may hold as one matrix.
FUSED = {"qkv": ("query", "key", "value"), "gate_up": ("gate", "up")}


class AttentionBackend(Protocol):
    """The attention to use: a pytree that knows which tokens see which. Nothing else in a model knows of rows."""

    def __call__(self, query: Array, key: Array, value: Array, cache: Any, window: int | None) -> tuple[Array, Any]:
        """Takes and returns `[packs, tokens, heads, dim]`, and also returns the layer's new cache."""


class Linear(nn.Module):
    """Every projection. The weight is `[out, in]`, as in Hugging Face files; it may be quantised, and adapted."""

    features: int
    use_bias: bool = False

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        given = self.variables.get("params", {})
        if isinstance(given.get("weight"), Quantised):
            outputs = project_quantised(inputs, given["weight"])
        else:
            weight = self.param("weight", matrix_init, (self.features, inputs.shape[-1]))
            outputs = project(inputs, weight.astype(inputs.dtype), inputs.dtype)
        if "adapter" in given:
            outputs += adapt(inputs, given["adapter"])
        if self.use_bias:
            outputs += self.param("bias", nn.initializers.zeros, (self.features,)).astype(inputs.dtype)
        return outputs


def _projections(parent: nn.Module, fused: str, widths: list[int], use_bias: bool, inputs: Array) -> list[Array]:
    """Applies the projections of `FUSED[fused]`, in one product if `parent` holds their weights stacked."""
    if parent.has_variable("params", fused):
        return jnp.split(Linear(sum(widths), use_bias, name=fused)(inputs), np.cumsum(widths[:-1]), axis=-1)
    return [Linear(width, use_bias, name=name)(inputs) for name, width in zip(FUSED[fused], widths, strict=True)]


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, inputs.shape[-1:])
        wide = inputs.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return normed.astype(inputs.dtype) * scale.astype(inputs.dtype)


class SelfAttention(nn.Module):
    spec: LayerSpec

    @nn.compact
    def __call__(
        self, hidden: Hidden, rotate: RotaryEmbedding, attend: AttentionBackend, cache: Any
    ) -> tuple[Hidden, Any]:
        spec = self.spec

        counts = spec.heads, spec.kv_heads, spec.kv_heads
        flat = _projections(self, "qkv", [count * spec.head_size for count in counts], spec.qkv_bias, hidden)
        query, key, value = (constrain(part.reshape(*hidden.shape[:2], -1, spec.head_size), HEADS) for part in flat)
        if spec.qk_norm:
            query = RMSNorm(spec.norm_eps, name="query_norm")(query)
            key = RMSNorm(spec.norm_eps, name="key_norm")(key)
        attended, cache = attend(rotate(query), rotate(key), value, cache, spec.window)
        return Linear(spec.hidden_size, spec.output_bias, name="output")(jax.lax.collapse(attended, 2)), cache


# Recomputing this is cheaper than keeping its intermediate values, which are the widest in a layer.
@jax.checkpoint
def _swiglu(gate: Array, up: Array) -> Array:
    return nn.silu(gate) * up


class MLP(nn.Module):
    width: int
    use_bias: bool

    @nn.compact
    def __call__(self, hidden: Hidden) -> Hidden:
        gate, up = (
            constrain(part, COLUMNS) for part in _projections(self, "gate_up", [self.width] * 2, self.use_bias, hidden)
        )
        return Linear(hidden.shape[-1], self.use_bias, name="down")(_swiglu(gate, up))


@jax.custom_jvp
def _differentiated_together(tree: Any) -> Any:
    """Returns `tree`, whose leaves' gradients are all computed before any is used.

    XLA would otherwise put off a layer's weight gradients, and keep the recomputed activations that they need.
    """
    return tree


@functools.partial(_differentiated_together.defjvp, symbolic_zeros=True)
def _with_barrier(primals: tuple, tangents: tuple) -> tuple:
    leaves, structure = jax.tree.flatten(tangents[0])
    # A frozen weight must not be given a gradient.
    moving = {index: leaf for index, leaf in enumerate(leaves) if not isinstance(leaf, SymbolicZero)}
    tied = jax.lax.optimization_barrier(moving)
    return primals[0], jax.tree.unflatten(structure, [tied.get(index, leaf) for index, leaf in enumerate(leaves)])


# Under `jit`, like layers are traced, differentiated and lowered once, however many there are.
@functools.partial(jax.jit, static_argnums=(0, 1))
def apply_once(module: nn.Module, remat: bool, weights: Any, *inputs: Any) -> Any:
    if not remat:
        return module.apply({"params": weights}, *inputs)
    weights, hidden = _differentiated_together((weights, inputs[0]))
    return jax.checkpoint(module.apply)({"params": weights}, hidden, *inputs[1:])


@functools.partial(jax.jit, static_argnums=0)
def _init(module: nn.Module, key: Array, *inputs: Any) -> Any:
    return module.init(key, *inputs)["params"]


def weights_of(parent: nn.Module, name: str, module: nn.Module, *inputs: Any) -> Any:
    """Returns the weights that `parent` holds under `name` for `apply_once`, and makes them if it is initialising."""
    return parent.variable("params", name, lambda: _init(module, parent.make_rng("params"), *inputs)).value

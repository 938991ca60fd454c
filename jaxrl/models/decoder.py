"""The one decoder behind every family."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import PackedAttention
from jaxrl.kernels.matmul import project
from jaxrl.models.layers import Attend, Hidden, Layer, RMSNorm, matrix_init
from jaxrl.models.rope import Rotation
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.tuning import WHOLE_MODEL, Params, Tuning, Weights
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, COLUMNS, GATHERED_TABLE, constrain, placed


class Decoder(nn.Module):
    """Maps embeddings to final hidden states. Looking up the embeddings and applying the head are separate steps."""

    spec: ModelSpec
    dtype: str = "float32"
    tuning: Tuning = WHOLE_MODEL

    @nn.compact
    def __call__(
        self,
        embeddings: Hidden,
        positions: Int[Array, "packs tokens"],
        attend: Attend,
        caches: Sequence[Any] | None = None,
        *,
        remat: bool = False,
    ) -> tuple[Hidden, list[Any]]:
        """Returns the normed hidden states and each layer's cache. `remat` recomputes layers in the backward pass."""
        spec = self.spec
        rotate = Rotation.at(positions, spec.rope)
        hidden, new_caches = embeddings, []
        for index, layer in enumerate(spec.layers):
            name, inputs = f"layer_{index}", (hidden, rotate, attend, None if caches is None else caches[index])
            weights = self.variable("params", name, self._init_layer, layer, inputs).value
            hidden, cache = _apply_layer(layer, remat, weights, *inputs)
            new_caches.append(cache)
        for name in dict.fromkeys(("embed", self._head_name)):
            self.variable("params", name, self._init_table, 1 if name == "score" else spec.vocab_size)
        return RMSNorm(spec.norm_eps, name="norm")(hidden), new_caches

    def _init_layer(self, layer: LayerSpec, inputs: tuple) -> Params:
        return _init_layer(layer, self.make_rng("params"), *inputs)

    def _init_table(self, rows: int) -> Params:
        return {"weight": matrix_init(self.make_rng("params"), (rows, self.spec.hidden_size))}

    @property
    def _head_name(self) -> str:
        return "score" if self.spec.scalar_head else "embed" if self.spec.tied_head else "head"

    @nn.nowrap
    def embed(self, params: Params, ids: Int[Array, "packs tokens"]) -> Hidden:
        return constrain(constrain(params["embed"]["weight"], GATHERED_TABLE)[ids].astype(self.dtype), BATCH)

    @nn.nowrap
    def head(self, params: Params) -> Float[Array, "vocab hidden"]:
        return params[self._head_name]["weight"].astype(self.dtype)

    @nn.nowrap
    def logits(self, params: Params, hidden: Hidden) -> Float[Array, "packs tokens vocab"]:
        return constrain(project(hidden, self.head(params), jnp.float32), COLUMNS)


# Under `jit`, like layers are traced, differentiated and lowered once, however many there are.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_layer(spec: LayerSpec, remat: bool, weights: Params, *inputs: Any) -> Any:
    apply = jax.checkpoint(Layer(spec).apply) if remat else Layer(spec).apply
    return apply({"params": weights}, *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _init_layer(spec: LayerSpec, key: Array, *inputs: Any) -> Any:
    return Layer(spec).init(key, *inputs)["params"]


def random_params(model: Decoder, key: Array) -> Params:
    embeddings = jnp.zeros((1, 1, model.spec.hidden_size))
    return model.init(key, embeddings, jnp.zeros((1, 1), jnp.int32), PackedAttention.causal(1, 1))["params"]


@functools.cache
def parameter_shapes(spec: ModelSpec) -> Params:
    """Returns the parameter tree in float32, without allocating it."""
    return jax.eval_shape(lambda: random_params(Decoder(spec), jax.random.key(0)))


@functools.cache
def weight_shapes(model: Decoder) -> Weights:
    """Returns the parameters as the model computes with them: tuned, and in its compute type."""
    return model.tuning.shapes(parameter_shapes(model.spec), model.dtype)


def placed_weights(model: Decoder, mesh: AnyMesh, trained_dtype: str | None = None) -> Weights:
    """Returns those shapes with the trainer's shardings. What is frozen is held once, so in the sampler's layout."""
    trained, frozen = weight_shapes(model)
    return Weights(placed(trained, mesh, trained_dtype), placed(frozen, mesh, for_sampling=True))


def parameter_count(spec: ModelSpec) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(spec)))


@functools.partial(jax.jit, static_argnums=0)
def causal_logits(
    model: Decoder, params: Params, ids: Int[Array, "batch length"]
) -> Float[Array, "batch length vocab"]:
    attention = PackedAttention.causal(*ids.shape)
    hidden, _ = model.apply({"params": params}, model.embed(params, ids), attention.depth, attention)
    return model.logits(params, hidden)

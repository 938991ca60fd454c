"""The one decoder behind every family."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.attention import PackedAttention
from jaxrl.kernels.matmul import project
from jaxrl.models.layers import DraftHead, Layer
from jaxrl.models.mixture import Routing
from jaxrl.models.parts import Attend, Hidden, RMSNorm, matrix_init
from jaxrl.models.rope import Rotation
from jaxrl.models.spec import ModelSpec
from jaxrl.models.tuning import WHOLE_MODEL, Params, Tuning, Weights, by_path, is_correction, is_draft
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, COLUMNS, GATHERED_TABLE, constrain, placed


class Output(NamedTuple):
    hidden: Hidden
    """After the final norm."""
    caches: list[Any]
    routings: list[Routing]
    """One for each layer that has experts."""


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
        replay: Int[Array, "packs tokens mixtures k"] | None = None,
        remat: bool = False,
    ) -> Output:
        """`replay` gives the experts to use, or -1. `remat` recomputes layers in the backward pass."""
        spec = self.spec
        rotate = Rotation.at(positions, spec.rope)
        hidden, new_caches, routings = embeddings, [], list[Routing]()
        for index, layer in enumerate(spec.layers):
            choices = replay[:, :, len(routings)] if layer.experts and replay is not None else None
            module, inputs = (
                Layer(layer, parent=None),
                (hidden, rotate, attend, caches[index] if caches else None, choices),
            )
            weights = self.variable("params", f"layer_{index}", self._init_module, module, inputs).value
            hidden, cache, routing = _apply(module, remat, weights, *inputs)
            new_caches.append(cache)
            routings += [routing] if routing else []
        for name in dict.fromkeys(("embed", self._head_name)):
            self.variable("params", name, self._init_table, 1 if name == "score" else spec.vocab_size)
        if spec.draft and self.is_initializing():
            head_inputs = hidden, hidden, rotate, attend, None
            self.variable("params", "draft", self._init_module, DraftHead(spec.draft, parent=None), head_inputs)
        return Output(RMSNorm(spec.norm_eps, name="norm")(hidden), new_caches, routings)

    @nn.nowrap
    def run(self, params: Params, *inputs: Any, **options: Any) -> Output:
        output: Any = self.apply({"params": params}, *inputs, **options)
        return output

    @nn.nowrap
    def draft(
        self,
        params: Params,
        embeddings: Hidden,
        previous: Hidden,
        positions: Array,
        attention: Any,
        cache: Any = None,
        *,
        remat: bool = False,
    ) -> tuple[Hidden, Hidden, Any]:
        """Runs the `DraftHead`. `previous` holds the state that predicted each token."""
        assert self.spec.draft is not None
        rotate, attend = Rotation.at(positions, self.spec.rope), attention.replace(skips_first=True)
        return _apply(DraftHead(self.spec.draft), remat, params["draft"], embeddings, previous, rotate, attend, cache)

    @nn.nowrap
    def _init_module(self, module: nn.Module, inputs: tuple) -> Params:
        return _init(module, self.make_rng("params"), *inputs)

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
def _apply(module: nn.Module, remat: bool, weights: Params, *inputs: Any) -> Any:
    return (jax.checkpoint(module.apply) if remat else module.apply)({"params": weights}, *inputs)


@functools.partial(jax.jit, static_argnums=0)
def _init(module: nn.Module, key: Array, *inputs: Any) -> Any:
    return module.init(key, *inputs)["params"]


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
    """Counts the model's own, which leaves out a draft head and the routers' untrained biases."""
    leaves = by_path(parameter_shapes(spec)).items()
    return sum(leaf.size for path, leaf in leaves if not (is_draft(path) or is_correction(path)))


@functools.partial(jax.jit, static_argnums=0)
def causal_logits(
    model: Decoder, params: Params, ids: Int[Array, "batch length"]
) -> Float[Array, "batch length vocab"]:
    attention = PackedAttention.causal(*ids.shape)
    return model.logits(params, model.run(params, model.embed(params, ids), attention.depth, attention).hidden)

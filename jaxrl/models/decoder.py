"""The one decoder behind every family."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.display import facts_line, html_table
from jaxrl.kernels.attention import PackedAttention
from jaxrl.kernels.experts import ExpertKernel
from jaxrl.kernels.matmul import project
from jaxrl.models.layers.attention import AttentionBackend
from jaxrl.models.layers.decoder_layer import DecoderLayer, DraftHead
from jaxrl.models.layers.linear import Hidden, matrix_init
from jaxrl.models.layers.moe import Routing
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.layers.tracing import apply_once, weights_of
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import WHOLE_MODEL, Params, SplitParams, TrainableSpec, by_path, is_correction, is_draft
from jaxrl.models.vision.inputs import Patches, VisionFeatures
from jaxrl.models.vision.tower import VisionTower
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, COLUMNS, GATHERED_TABLE, constrain, placed


class DecoderOutput(NamedTuple):
    hidden: Hidden
    """After the final norm."""
    caches: list[Any]
    routings: list[Routing]
    """One for each layer that has experts."""


class Decoder(nn.Module):
    """Maps embeddings to final hidden states. Looking up the embeddings and applying the head are separate steps."""

    spec: ModelSpec
    dtype: str = "float32"
    tuning: TrainableSpec = WHOLE_MODEL
    replicates_tower: bool = False
    """Whether each device runs a whole vision tower on pictures of its own."""
    expert_kernel: ExpertKernel = "plain"

    @nn.compact
    def __call__(
        self,
        embeddings: Hidden,
        positions: Int[Array, "packs tokens"],
        attend: AttentionBackend,
        caches: Sequence[Any] | None = None,
        *,
        vision_features: VisionFeatures | None = None,
        replay: Int[Array, "packs tokens mixtures k"] | None = None,
        remat: bool = False,
    ) -> DecoderOutput:
        """`replay` gives the experts to use, or -1. `remat` recomputes layers in the backward pass."""
        spec = self.spec
        hidden = embeddings
        new_caches = []
        routings = list[Routing]()
        is_visual = None
        if vision_features:
            hidden = vision_features.filled_in(hidden)
            positions = vision_features.coordinates
            is_visual = vision_features.is_visual
        rotate = RotaryEmbedding.at(positions, spec.rope)
        for index, layer in enumerate(spec.layers):
            choices = replay[:, :, len(routings)] if layer.experts and replay is not None else None
            module = DecoderLayer(layer, self.expert_kernel, parent=None)
            inputs = hidden, rotate, attend, caches[index] if caches else None, choices, is_visual
            weights = weights_of(self, f"layer_{index}", module, *inputs)
            hidden, cache, routing = apply_once(module, remat, weights, *inputs)
            if vision_features and index + 1 < vision_features.features.shape[2]:
                hidden += vision_features.features[:, :, index + 1]
            new_caches.append(cache)
            routings += [routing] if routing else []
        for name in dict.fromkeys(("embed", self._head_name)):
            self.variable("params", name, self._init_table, 1 if name == "score" else spec.vocab_size)
        if spec.draft and self.is_initializing():
            weights_of(self, "draft", DraftHead(spec.draft, parent=None), hidden, hidden, rotate, attend, None)
        return DecoderOutput(RMSNorm(spec.norm_eps, name="norm")(hidden), new_caches, routings)

    @nn.nowrap
    def run(self, params: Params, *inputs: Any, **options: Any) -> DecoderOutput:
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
        rotate = RotaryEmbedding.at(positions, self.spec.rope)
        attend = attention.replace(skips_first=True)
        head = DraftHead(self.spec.draft, self.expert_kernel)
        return apply_once(head, remat, params["draft"], embeddings, previous, rotate, attend, cache)

    @nn.nowrap
    def weight_shapes(self) -> SplitParams:
        return self.tuning.shapes(parameter_shapes(self.spec), self.dtype)

    @nn.nowrap
    def layers_in_a_pass(self) -> tuple[LayerSpec, ...]:
        """Those whose activations an update holds at once."""
        return self.spec.layers

    @nn.nowrap
    def facts(self) -> dict[str, Any]:
        spec = self.spec
        trained = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(self).trained))
        facts = {"parameters": f"{parameter_count(spec):,}", "trained": self.tuning.is_partial and f"{trained:,}"}
        facts |= {"layers": str(len(spec.layers)), "experts": bool(spec.mixtures) and str(spec.mixtures[0].count)}
        facts |= {"vision blocks": spec.vision is not None and str(len(spec.vision.blocks)), "dtype": self.dtype}
        return {name: value for name, value in facts.items() if value}

    def __repr__(self) -> str:
        return facts_line(type(self).__name__, self.facts())

    @nn.nowrap
    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self.facts().items())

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


def random_params(model: Decoder, key: Array) -> Params:
    spec = model.spec
    inputs = jnp.zeros((1, 1, spec.hidden_size)), jnp.zeros((1, 1), jnp.int32), PackedAttention.causal(1, 1)
    if not spec.vision:
        return model.init(key, *inputs)["params"]
    tower = VisionTower(spec.vision).init(jax.random.fold_in(key, 1), Patches.blank(spec.vision, packs=1, tokens=1))
    return (
        model.init(key, *inputs, vision_features=VisionFeatures.blank(spec.vision, (1, 1), "float32"))["params"]
        | tower["params"]
    )


@functools.cache
def parameter_shapes(spec: ModelSpec) -> Params:
    """Returns the parameter tree in float32, without allocating it."""
    return jax.eval_shape(lambda: random_params(Decoder(spec), jax.random.key(0)))


@functools.cache
def weight_shapes(model: Decoder) -> SplitParams:
    """Returns the parameters as the model computes with them: tuned, and in its compute type."""
    return model.weight_shapes()


def placed_weights(model: Decoder, mesh: AnyMesh, trained_dtype: str | None = None) -> SplitParams:
    """Returns those shapes with the trainer's shardings. What is frozen is held once, so in the sampler's layout."""
    trained, frozen = weight_shapes(model)
    return SplitParams(placed(trained, mesh, trained_dtype), placed(frozen, mesh, for_sampling=True))


def parameter_count(spec: ModelSpec) -> int:
    """Counts the model's own, which leaves out a draft head and the routers' untrained biases."""
    leaves = by_path(parameter_shapes(spec)).items()
    return sum(leaf.size for path, leaf in leaves if not (is_draft(path) or is_correction(path)))


@functools.partial(jax.jit, static_argnums=0)
def causal_logits(
    model: Decoder, params: Params, ids: Int[Array, "batch length"], vision_features: VisionFeatures | None = None
) -> Float[Array, "batch length vocab"]:
    attention = PackedAttention.causal(*ids.shape)
    embeddings = model.embed(params, ids)
    return model.logits(
        params, model.run(params, embeddings, attention.depth, attention, vision_features=vision_features).hidden
    )

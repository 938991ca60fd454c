"""Defines the decoder that every model family uses."""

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
from jaxrl.models.trainable import (
    CARRIED,
    WHOLE_MODEL,
    Params,
    SplitParams,
    TrainableSpec,
    by_path,
    from_paths,
    is_correction,
    is_draft,
)
from jaxrl.models.vision.inputs import Patches, VisionFeatures
from jaxrl.models.vision.tower import VisionTower
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, COLUMNS, GATHERED_TABLE, constrain, placed


class DecoderOutput(NamedTuple):
    hidden: Hidden
    """The hidden states after the final norm."""
    caches: list[Any]
    routings: list[Routing]
    """The router's output in each layer that has experts."""


class Decoder(nn.Module):
    """Maps embeddings to final hidden states. Looking up the embeddings and applying the head are separate steps."""

    spec: ModelSpec
    dtype: str = "float32"
    tuning: TrainableSpec = WHOLE_MODEL
    replicates_tower: bool = False
    """Whether each device runs a whole vision tower on its own images and videos."""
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
        """Runs all layers and the final norm.

        `replay` gives the experts to use, with -1 where the router should choose. `remat` recomputes each layer in the
        backward pass.
        """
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
        rotate_sliding = RotaryEmbedding.at(positions, spec.sliding_rope) if spec.sliding_rope else rotate
        for index, layer in enumerate(spec.layers):
            choices = replay[:, :, len(routings)] if layer.experts and replay is not None else None
            module = DecoderLayer(layer, self.expert_kernel, parent=None)
            layer_cache = caches[index] if caches else None
            inputs = hidden, rotate_sliding if layer.window else rotate, attend, layer_cache, choices, is_visual
            weights = weights_of(self, f"layer_{index}", module, *inputs)
            hidden, cache, routing = apply_once(module, remat, weights, *inputs)
            if vision_features and index + 1 < vision_features.features.shape[2]:
                hidden += vision_features.features[:, :, index + 1]
            new_caches.append(cache)
            if routing:
                routings.append(routing)
        for name in dict.fromkeys(("embed", self._head_name)):
            rows = 1 if name == "score" else spec.vocab_size
            self.variable("params", name, self._init_table, rows)
        if spec.draft and self.is_initializing():
            weights_of(self, "draft", DraftHead(spec.draft, parent=None), hidden, hidden, rotate, attend, None)
        if spec.carried and self.is_initializing():
            self.variable("params", CARRIED, self._init_carried)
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
        """Returns the layers whose activations an update holds at once."""
        return self.spec.layers

    @nn.nowrap
    def facts(self) -> dict[str, Any]:
        """Returns the summary that `repr` and notebooks show."""
        spec = self.spec
        facts = {"parameters": f"{parameter_count(spec):,}"}
        if self.tuning.is_partial:
            trained = sum(leaf.size for leaf in jax.tree.leaves(weight_shapes(self).trained))
            facts["trained"] = f"{trained:,}"
        facts["layers"] = str(len(spec.layers))
        if spec.mixtures:
            facts["experts"] = str(spec.mixtures[0].count)
        if spec.vision is not None:
            facts["vision blocks"] = str(len(spec.vision.blocks))
        facts["dtype"] = self.dtype
        return facts

    def __repr__(self) -> str:
        return facts_line(type(self).__name__, self.facts())

    @nn.nowrap
    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self.facts().items())

    def _init_table(self, rows: int) -> Params:
        return {"weight": matrix_init(self.make_rng("params"), (rows, self.spec.hidden_size))}

    def _init_carried(self) -> Params:
        return from_paths({name.replace(".", "/"): jnp.zeros(shape) for name, shape in self.spec.carried})

    @property
    def _head_name(self) -> str:
        if self.spec.scalar_head:
            return "score"
        return "embed" if self.spec.tied_head else "head"

    @nn.nowrap
    def embed(self, params: Params, ids: Int[Array, "packs tokens"]) -> Hidden:
        table = constrain(params["embed"]["weight"], GATHERED_TABLE)
        return constrain(table[ids].astype(self.dtype), BATCH)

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
    patches = Patches.blank(spec.vision, packs=1, tokens=1)
    tower_params = VisionTower(spec.vision).init(jax.random.fold_in(key, 1), patches)["params"]
    features = VisionFeatures.blank(spec.vision, (1, 1), "float32")
    decoder_params = model.init(key, *inputs, vision_features=features)["params"]
    return decoder_params | tower_params


@functools.cache
def parameter_shapes(spec: ModelSpec) -> Params:
    """Returns the parameter tree in float32, without allocating it."""
    return jax.eval_shape(lambda: random_params(Decoder(spec), jax.random.key(0)))


@functools.cache
def weight_shapes(model: Decoder) -> SplitParams:
    """Returns the shapes that the model computes with: split into trained and frozen, and in its compute type."""
    return model.weight_shapes()


def placed_weights(model: Decoder, mesh: AnyMesh, trained_dtype: str | None = None) -> SplitParams:
    """Returns `weight_shapes` with the trainer's shardings.

    Frozen weights are held only once, so they take the sampler's layout.
    """
    trained, frozen = weight_shapes(model)
    return SplitParams(placed(trained, mesh, trained_dtype), placed(frozen, mesh, for_sampling=True))


def parameter_count(spec: ModelSpec) -> int:
    """Counts the parameters, without those of a draft head and the routers' untrained biases."""
    leaves = by_path(parameter_shapes(spec)).items()
    return sum(leaf.size for path, leaf in leaves if not (is_draft(path) or is_correction(path)))


@functools.partial(jax.jit, static_argnums=0)
def causal_logits(
    model: Decoder, params: Params, ids: Int[Array, "batch length"], vision_features: VisionFeatures | None = None
) -> Float[Array, "batch length vocab"]:
    """Returns the logits of a plain batch of sequences, under ordinary causal attention."""
    attention = PackedAttention.causal(*ids.shape)
    embeddings = model.embed(params, ids)
    output = model.run(params, embeddings, attention.depth, attention, vision_features=vision_features)
    return model.logits(params, output.hidden)

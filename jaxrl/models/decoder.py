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
from jaxrl.kernels.log_probs import head_logits
from jaxrl.models.layers.attention import AttentionBackend
from jaxrl.models.layers.decoder_layer import DecoderLayer, DraftHead
from jaxrl.models.layers.linear import Hidden, matrix_init
from jaxrl.models.layers.moe import Routing
from jaxrl.models.layers.norm import RMSNorm
from jaxrl.models.layers.per_layer_inputs import PerLayerInputs, scaled_rows
from jaxrl.models.layers.tracing import apply_once, weights_of
from jaxrl.models.rope import RotaryEmbedding
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.trainable import (
    CARRIED,
    PER_LAYER,
    WHOLE_MODEL,
    Params,
    SplitParams,
    TrainableSpec,
    by_path,
    from_paths,
    is_buffer,
    is_draft,
)
from jaxrl.models.vision.inputs import Patches, VisionFeatures
from jaxrl.models.vision.tower import VisionTower
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import placed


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
        ids: Int[Array, "packs tokens"] | None = None,
        vision_features: VisionFeatures | None = None,
        replay: Int[Array, "packs tokens mixtures k"] | None = None,
        remat: bool = False,
    ) -> DecoderOutput:
        """Runs all layers and the final norm.

        A model with per-layer inputs needs the `ids` too. `replay` gives the experts to use, with -1 where the router
        should choose. `remat` recomputes each layer in the backward pass.
        """
        spec = self.spec
        hidden = embeddings
        routings = list[Routing]()
        is_visual = None
        if vision_features:
            hidden = vision_features.filled_in(hidden)
            is_visual = vision_features.is_visual
        positions = self._positions(positions, vision_features)
        rotate = RotaryEmbedding.at(positions, spec.rope)
        rotate_sliding = RotaryEmbedding.at(positions, spec.sliding_rope) if spec.sliding_rope else rotate
        own_inputs = self._per_layer_inputs(hidden, ids, vision_features)
        new_caches = list(caches[: len(spec.layers)]) if caches else [None] * len(spec.layers)
        last_cache_by_window: dict[int | None, Any] = {}
        for index, layer in enumerate(spec.layers):
            inputs = (
                hidden,
                rotate_sliding if layer.window else rotate,
                _with_whole_images(attend, vision_features) if layer.sees_whole_images else attend,
                last_cache_by_window[layer.window] if layer.reuses_keys else new_caches[index],
                replay[:, :, len(routings)] if layer.experts and replay is not None else None,
                is_visual,
                own_inputs[index],
            )
            module = DecoderLayer(layer, self.expert_kernel, parent=None)
            weights = weights_of(self, f"layer_{index}", module, *inputs)
            hidden, cache, routing = apply_once(module, remat, weights, *inputs)
            if vision_features and index + 1 < vision_features.features.shape[2]:
                hidden += vision_features.features[:, :, index + 1]
            if not layer.reuses_keys:
                new_caches[index] = last_cache_by_window[layer.window] = cache
            if routing:
                routings.append(routing)
        for name in dict.fromkeys(("embed", self._head_name)):
            rows = 1 if name == "score" else spec.vocab_size
            self.variable("params", name, self._init_table, rows)
        if spec.draft and self.is_initializing():
            weights_of(self, "draft", DraftHead(spec.draft, parent=None), hidden, hidden, rotate, attend, None)
        if spec.carried and self.is_initializing():
            self.variable("params", CARRIED, self._init_carried)
        normed = RMSNorm(spec.norm_eps, spec.zero_centred_norms, name="norm")(hidden)
        return DecoderOutput(normed, new_caches, routings)

    @nn.nowrap
    def _positions(self, positions: Array, vision_features: VisionFeatures | None) -> Array:
        """Returns what RoPE turns by: the coordinates within images, if the model has multimodal RoPE."""
        return vision_features.coordinates if vision_features and self.spec.rope.axes else positions

    @nn.nowrap
    def _per_layer_inputs(
        self, embeddings: Hidden, ids: Array | None, vision_features: VisionFeatures | None
    ) -> Sequence[Array | None]:
        spec = self.spec
        if not spec.per_layer_inputs:
            return [None] * len(spec.layers)
        assert ids is not None
        if vision_features:
            ids = jnp.where(vision_features.is_placeholder, spec.per_layer_inputs.placeholder_id, ids)
        return PerLayerInputs(spec.per_layer_inputs, len(spec.layers), spec.norm_eps, name=PER_LAYER)(embeddings, ids)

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
        vision_features: VisionFeatures | None = None,
        remat: bool = False,
    ) -> tuple[Hidden, Hidden, Any]:
        """Runs the `DraftHead`. `previous` holds the state that predicted each token."""
        assert self.spec.draft is not None
        if vision_features:
            embeddings = vision_features.filled_in(embeddings)
        rotate = RotaryEmbedding.at(self._positions(positions, vision_features), self.spec.rope)
        attend = attention.replace(skips_first=True)
        head = DraftHead(self.spec.draft, self.expert_kernel)
        normed, state, cache = apply_once(head, remat, params["draft"], embeddings, previous, rotate, attend, cache)
        return normed, normed if self.spec.drafts_from_normed else state, cache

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
        return scaled_rows(params["embed"]["weight"], ids, self.spec.embedding_scale, self.dtype)

    @nn.nowrap
    def head(self, params: Params) -> Float[Array, "vocab hidden"]:
        return params[self._head_name]["weight"].astype(self.dtype)

    @property
    def logit_cap(self) -> float | None:
        return None if self.spec.scalar_head else self.spec.logit_cap

    @nn.nowrap
    def logits(self, params: Params, hidden: Hidden) -> Float[Array, "packs tokens vocab"]:
        return head_logits(hidden, self.head(params), self.logit_cap)


def _with_whole_images(attend: AttentionBackend, vision_features: VisionFeatures | None) -> AttentionBackend:
    if vision_features is None:
        return attend
    # Only packs hold images.
    assert isinstance(attend, PackedAttention)
    return attend.with_whole_images(vision_features.is_placeholder)


def random_params(model: Decoder, key: Array) -> Params:
    spec = model.spec
    ids = jnp.zeros((1, 1), jnp.int32)
    inputs = jnp.zeros((1, 1, spec.hidden_size)), ids, PackedAttention.causal(1, 1)
    if not spec.vision:
        return model.init(key, *inputs, ids=ids)["params"]
    patches = Patches.blank(spec.vision, packs=1, tokens=1)
    tower_params = VisionTower(spec.vision).init(jax.random.fold_in(key, 1), patches)["params"]
    features = VisionFeatures.blank(spec.vision, (1, 1), "float32")
    decoder_params = model.init(key, *inputs, ids=ids, vision_features=features)["params"]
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
    """Counts the parameters, without those of a draft head and the stored numbers that are never trained."""
    leaves = by_path(parameter_shapes(spec)).items()
    return sum(leaf.size for path, leaf in leaves if not (is_draft(path) or is_buffer(path)))


@functools.partial(jax.jit, static_argnums=0)
def causal_logits(
    model: Decoder, params: Params, ids: Int[Array, "batch length"], vision_features: VisionFeatures | None = None
) -> Float[Array, "batch length vocab"]:
    """Returns the logits of a plain batch of sequences, under ordinary causal attention."""
    attention = PackedAttention.causal(*ids.shape)
    embeddings = model.embed(params, ids)
    output = model.run(params, embeddings, attention.depth, attention, ids=ids, vision_features=vision_features)
    return model.logits(params, output.hidden)

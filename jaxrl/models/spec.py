"""Describes a model's architecture, in terms that are the same for every family."""

import dataclasses
from typing import Literal

from jaxrl.models.rope import RopeSpec
from jaxrl.models.vision.spec import VisionSpec

Activation = Literal["silu", "tanh_gelu"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    count: int
    top_k: int
    width: int
    shared_width: int = 0
    """The width of the shared MLP that every token also goes through."""
    sigmoid: bool = False
    """Whether each expert is scored alone by a sigmoid, rather than by a softmax over all."""
    corrected: bool = False
    """Whether a bias, which gradients do not train, shifts the choice but not the gates."""
    norm_floor: float | None = None
    """The lower bound on the sum that the gates are divided by; None leaves them unnormalised."""
    groups: int = 1
    top_groups: int = 1
    """How many of the groups a token may choose its experts from."""
    scale: float = 1.0
    activation: Activation = "silu"
    """That of the routed experts and of the shared MLP."""
    clamp: float | None = None
    """The limit of gpt-oss's clamped SwiGLU, which then replaces `activation`."""
    has_biases: bool = False
    """Whether the router and the routed experts have biases."""
    gated_shared: bool = False
    """Whether each token scales the shared MLP's output by a learnt sigmoid."""
    branch_norm_eps: float | None = None
    """If set, the routed experts are a branch beside the shared MLP, and each branch has its own norms (Gemma 4).

    The router then reads the residual stream, and has a learnt scale for each channel and for each expert.
    """


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """A gated delta net (arXiv:2412.06464), which keeps a state of fixed size in place of keys and values."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int
    interleaved: bool = False
    """Whether the inputs come from two fused matrices, whose rows are ordered by key head (Qwen3-Next)."""

    @property
    def conv_channels(self) -> int:
        """The width of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """One decoder layer. Layers with equal specs are traced only once."""

    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    activation: Activation = "silu"
    zero_centred_norms: bool = False
    """Whether norms multiply by 1 + their weight."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_spans_heads: bool = False
    """Whether QK-norm takes all of a token's heads as one vector, rather than each head apart."""
    input_norms: bool = True
    """Whether the inputs of attention and of the MLP are normed."""
    output_norms: bool = False
    """Whether their outputs are normed, before they join the residual stream."""
    fused_projections: bool = False
    """Whether queries, keys and values come from one matrix, and the MLP's gate and up from another."""
    has_rope: bool = True
    window: int | None = None
    """How many tokens a query sees, itself included; None for all."""
    sees_whole_images: bool = False
    """Whether an image's tokens also attend to its later ones."""
    score_scale: float | None = None
    """What attention scores are multiplied by, if not by `head_size ** -0.5`."""
    has_sinks: bool = False
    """Whether each head has a learnt logit that takes a share of the softmax, but has no value."""
    gated_attention: bool = False
    """Whether the query projection also gives a gate, whose sigmoid multiplies each head's output."""
    value_norm: bool = False
    """Whether values are normed, without a weight."""
    values_from_keys: bool = False
    """Whether the key projection also gives the values."""
    reuses_keys: bool = False
    """Whether the keys and values are those of the last layer that has its own, and the same window."""
    gated_delta: GatedDeltaSpec | None = None
    """If set, it takes the place of attention."""
    has_output_scale: bool = False
    """Whether the layer's whole output is multiplied by a stored number, which is not trained."""
    experts: ExpertsSpec | None = None
    visual_experts: ExpertsSpec | None = None
    """A second set of experts, for image and video tokens."""

    @property
    def caches_keys(self) -> bool:
        return not (self.reuses_keys or self.gated_delta)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PerLayerInputSpec:
    """A second table of embeddings, from which every layer gets an input of its own (Gemma 4)."""

    vocab_size: int
    size: int
    placeholder_id: int
    """The token whose embeddings an image's placeholders take."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    norm_eps: float
    tied_head: bool
    rope: RopeSpec
    sliding_rope: RopeSpec | None = None
    """The RoPE of the layers that have a window, if it differs from the others'."""
    layers: tuple[LayerSpec, ...]
    embedding_scale: float = 1.0
    per_layer_inputs: PerLayerInputSpec | None = None
    logit_cap: float | None = None
    """If set, logits become `cap * tanh(logits / cap)`."""
    scalar_head: bool = False
    """Whether the head gives one number for each token, as a critic's does, instead of logits."""
    draft: LayerSpec | None = None
    """The layer of a multi-token-prediction head."""
    drafts_from_normed: bool = False
    """Whether a further draft starts from the head's state after its last norm, rather than before."""
    vision: VisionSpec | None = None
    carried: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The name and shape of each tensor that is loaded and saved with the model, but never computed with."""

    @property
    def zero_centred_norms(self) -> bool:
        return self.layers[0].zero_centred_norms

    @property
    def mixtures(self) -> list[ExpertsSpec]:
        """The experts of each layer that has any."""
        return [layer.experts for layer in self.layers if layer.experts]

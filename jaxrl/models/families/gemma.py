"""Defines the text models of Gemma 3 and Gemma 4."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.dense import TENSOR_NAMES, in_layers
from jaxrl.models.families.family import ExpertKeys, Family
from jaxrl.models.families.rope_config import rope_keys, rope_spec
from jaxrl.models.families.sliding import WINDOW_BY_LAYER_TYPE, with_rope_by_layer_type, with_sliding_layers
from jaxrl.models.spec import ExpertsSpec, LayerSpec, ModelSpec, PerLayerInputSpec

_FOUR_NORMS = {
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_SWITCHES: dict[str, bool | str] = {
    "qkv_bias": "attention_bias",
    "output_bias": "attention_bias",
    "qk_norm": True,
    "output_norms": True,
}
_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


class _GemmaConfig(pydantic.BaseModel):
    final_logit_softcapping: PositiveFloat | None = None

    def applied_to(self, spec: ModelSpec, layers: list[LayerSpec], **fields: Any) -> ModelSpec:
        scale = spec.hidden_size**0.5
        return dataclasses.replace(
            spec, layers=tuple(layers), embedding_scale=scale, logit_cap=self.final_logit_softcapping, **fields
        )


class _Gemma3Config(_GemmaConfig):
    query_pre_attn_scalar: PositiveFloat = 256
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = None
    """True is an embedding model, which cannot generate."""


def _gemma3_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return with_rope_by_layer_type(config, config.get("rope_local_base_freq", 1e4))


def _with_gemma3_layers(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    config = _Gemma3Config.model_validate(keys)
    spec = with_sliding_layers(spec, keys, config.sliding_window_pattern)
    scale = config.query_pre_attn_scalar**-0.5
    return config.applied_to(spec, [dataclasses.replace(layer, score_scale=scale) for layer in spec.layers])


GEMMA3_TEXT = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    classifier_stem="Gemma3Text",
    tensor_names=TENSOR_NAMES | in_layers(_FOUR_NORMS),
    activation="tanh_gelu",
    switches=_SWITCHES | {"zero_centred_norms": True},
    defaults=_DEFAULTS | {"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096},
    fixed=WINDOW_BY_LAYER_TYPE,
    has_windows=True,
    states_scaled_length=True,
    text_keys=_gemma3_keys,
    with_extras=_with_gemma3_layers,
    turn_ends=("<end_of_turn>",),
)


class _Gemma4ExpertKeys(ExpertKeys):
    enable_moe_block: bool = False
    num_experts: PositiveInt | None = None
    top_k_experts: PositiveInt | None = None
    moe_intermediate_size: PositiveInt | None = None
    intermediate_size: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6

    def spec(self) -> ExpertsSpec:
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ModelError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        return ExpertsSpec(
            count=self.num_experts,
            top_k=self.top_k_experts,
            width=self.moe_intermediate_size,
            shared_width=self.intermediate_size,
            norm_floor=0.0,
            activation="tanh_gelu",
            branch_norm_eps=self.rms_norm_eps,
        )

    def is_sparse(self, layer: int) -> bool:
        return self.enable_moe_block


class _HeadsConfig(pydantic.BaseModel, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class _Gemma4Config(_GemmaConfig):
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[int, _HeadsConfig] | None = None
    """What transformers writes in place of the two keys above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: NonNegativeInt = 256
    vocab_size_per_layer_input: PositiveInt = 262_144
    pad_token_id: NonNegativeInt | None = 0
    use_bidirectional_attention: Literal["vision"] | None = None

    def heads(self, index: int, is_full: bool) -> _HeadsConfig:
        if self.per_layer_config is not None:
            return self.per_layer_config.get(index, _HeadsConfig())
        if not is_full:
            return _HeadsConfig()
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        return _HeadsConfig(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)

    def layer(self, template: LayerSpec, index: int, count: int) -> LayerSpec:
        # transformers makes the last layer a full one, whatever `layer_types` says.
        window = template.window if index < count - 1 else None
        heads = self.heads(index, is_full=window is None)
        reuses_keys = index >= count - self.num_kv_shared_layers
        mlp_size = template.mlp_size * (2 if reuses_keys and self.use_double_wide_mlp else 1)
        return dataclasses.replace(
            template,
            window=window,
            head_size=heads.head_dim or template.head_size,
            kv_heads=heads.num_key_value_heads or template.kv_heads,
            score_scale=1.0,
            values_from_keys=self.attention_k_eq_v and window is None,
            reuses_keys=reuses_keys,
            sees_whole_images=self.use_bidirectional_attention == "vision" and window is not None,
            mlp_size=mlp_size,
            experts=template.experts and dataclasses.replace(template.experts, shared_width=mlp_size),
        )

    def per_layer_inputs(self, vocab_size: int) -> PerLayerInputSpec | None:
        if not self.hidden_size_per_layer_input:
            return None
        if self.vocab_size_per_layer_input < vocab_size:
            raise ModelError(f"vocab_size_per_layer_input should be at least vocab_size, {vocab_size}.")
        return PerLayerInputSpec(
            vocab_size=self.vocab_size_per_layer_input,
            size=self.hidden_size_per_layer_input,
            placeholder_id=self.pad_token_id or 0,
        )


def _gemma4_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    default = {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
    return with_rope_by_layer_type({**config, "rope_parameters": rope_keys(config) or default}, 1e4)


def _with_gemma4_layers(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    config = _Gemma4Config.model_validate(keys)
    spec = with_sliding_layers(spec, keys, period=6)
    layers = [config.layer(layer, index, len(spec.layers)) for index, layer in enumerate(spec.layers)]
    _check_kinds(layers)
    rope = rope_spec(keys, layers[-1].head_size, adjacent_pairs=False, partial=False)
    return config.applied_to(spec, layers, rope=rope, per_layer_inputs=config.per_layer_inputs(spec.vocab_size))


def _check_kinds(layers: list[LayerSpec]) -> None:
    """Checks that the full layers can share RoPE and keys, and the sliding ones too."""
    windows = {layer.window for layer in layers}
    if len({(layer.window, layer.head_size, layer.kv_heads) for layer in layers}) > len(windows):
        raise ModelError("per_layer_config should give all layers of one type the same heads.")
    if windows != {layer.window for layer in layers if not layer.reuses_keys}:
        raise ModelError("num_kv_shared_layers leaves a type of layer without keys to reuse.")
    if any(layer.heads % layer.kv_heads for layer in layers):
        raise ModelError("num_global_key_value_heads does not divide num_attention_heads.")


_PROJECTIONS = ("gate", "up", "down")
_GEMMA4_LAYER = {
    **_FOUR_NORMS,
    "output_scale": "layer_scalar",
    "input_gate": "per_layer_input_gate",
    "input_projection": "per_layer_projection",
    "input_norm": "post_per_layer_input_norm",
    # Beside experts, the dense MLP is what other families call a shared expert.
    **{f"mlp/shared/{part}": f"mlp.{part}_proj" for part in _PROJECTIONS},
    **{f"mlp/experts/{part}": f"experts.{{e}}.{part}_proj" for part in _PROJECTIONS},
    "mlp/router/weight": "router.proj.weight",
    "mlp/router/scale": "router.scale",
    "mlp/router/expert_scale": "router.per_expert_scale",
    "mlp/shared_norm": "post_feedforward_layernorm_1",
    "mlp/input_norm": "pre_feedforward_layernorm_2",
    "mlp/output_norm": "post_feedforward_layernorm_2",
}
_PER_LAYER_INPUTS = {
    "per_layer/table": "model.embed_tokens_per_layer.weight",
    "per_layer/projection": "model.per_layer_model_projection",
    "per_layer/norm": "model.per_layer_projection_norm",
}

GEMMA4_TEXT = Family(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    tensor_names=TENSOR_NAMES | in_layers(_GEMMA4_LAYER) | _PER_LAYER_INPUTS,
    stacks_experts=True,
    activation="tanh_gelu",
    switches=_SWITCHES | {"value_norm": True, "has_output_scale": True},
    defaults=_DEFAULTS | {"vocab_size": 262_144, "num_hidden_layers": 30, "sliding_window": 512},
    fixed=WINDOW_BY_LAYER_TYPE,
    expert_keys=_Gemma4ExpertKeys,
    has_windows=True,
    text_keys=_gemma4_keys,
    with_extras=_with_gemma4_layers,
    turn_ends=("<turn|>", "<|tool_response>"),
)

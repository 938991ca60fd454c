"""Defines Qwen3-Next and Qwen3.5, in which three layers in four are gated delta nets."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import AliasChoices, NonNegativeInt, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families import vision_config
from jaxrl.models.families.dense import nested_names
from jaxrl.models.families.family import Family
from jaxrl.models.families.moe import QWEN3_MOE, Qwen3Keys
from jaxrl.models.families.vision_language import DEEPSTACK_TOWER
from jaxrl.models.spec import ExpertsSpec, GatedDeltaSpec, ModelSpec

_LAYER = "layer_{n}/"
_STORED_LAYER = "model.layers.{n}."
_DELTA_NET = {
    "qkv": "in_proj_qkv",
    "z": "in_proj_z",
    "beta": "in_proj_b",
    "time_step": "in_proj_a",
    "qkvz": "in_proj_qkvz",
    "beta_time_step": "in_proj_ba",
    "conv": "conv1d.weight",
    "log_rate": "A_log",
    "step_bias": "dt_bias",
    "norm": "norm",
    "output": "out_proj",
}
_BODY = {
    **{path: name.replace("shared_experts", "shared_expert") for path, name in QWEN3_MOE.tensor_names.items()},
    **{f"{_LAYER}linear_attention/{path}": f"{_STORED_LAYER}linear_attn.{name}" for path, name in _DELTA_NET.items()},
    f"{_LAYER}mlp/shared_gate": f"{_STORED_LAYER}mlp.shared_expert_gate.weight",
}
_DRAFT = {
    "draft/embed_norm": "mtp.pre_fc_norm_embedding",
    "draft/state_norm": "mtp.pre_fc_norm_hidden",
    "draft/merge": "mtp.fc",
    "draft/norm": "mtp.norm",
    **{
        path.replace(_LAYER, "draft/layer/"): name.replace(_STORED_LAYER, "mtp.layers.0.")
        for path, name in _BODY.items()
        if path.startswith(_LAYER)
    },
}


class _SharedExpertKeys(Qwen3Keys):
    shared_expert_intermediate_size: PositiveInt = 512

    def spec(self) -> ExpertsSpec:
        return dataclasses.replace(super().spec(), shared_width=self.shared_expert_intermediate_size, gated_shared=True)


class _HybridConfig(pydantic.BaseModel):
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt = 16
    linear_num_value_heads: PositiveInt = 32
    linear_key_head_dim: PositiveInt = 128
    linear_value_head_dim: PositiveInt = 128
    linear_conv_kernel_dim: int = pydantic.Field(default=4, ge=2, le=64)
    attn_output_gate: Literal[True] = True
    draft_layers: NonNegativeInt = pydantic.Field(
        1, validation_alias=AliasChoices("mtp_num_hidden_layers", "num_nextn_predict_layers")
    )
    mtp_use_dedicated_embeddings: Literal[False] = False

    def is_linear(self, count: int) -> list[bool]:
        if self.layer_types is None:
            return [(index + 1) % self.full_attention_interval != 0 for index in range(count)]
        if len(self.layer_types) != count:
            raise ModelError(f"layer_types has {len(self.layer_types)} entries for {count} layers.")
        return [kind == "linear_attention" for kind in self.layer_types]


def _with_delta_nets(spec: ModelSpec, keys: Mapping[str, Any], *, interleaved: bool = False) -> ModelSpec:
    """Replaces attention in the linear layers, and adds the draft head, whose layer is a full one."""
    config = _HybridConfig.model_validate(keys)
    if config.linear_num_value_heads % config.linear_num_key_heads:
        raise ModelError("linear_num_key_heads does not divide linear_num_value_heads.")
    net = GatedDeltaSpec(
        key_heads=config.linear_num_key_heads,
        value_heads=config.linear_num_value_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        interleaved=interleaved,
    )
    layers = tuple(
        dataclasses.replace(layer, gated_delta=net) if is_linear else layer
        for layer, is_linear in zip(spec.layers, config.is_linear(len(spec.layers)), strict=True)
    )
    draft = spec.layers[-1] if config.draft_layers else None
    return dataclasses.replace(spec, layers=layers, draft=draft, drafts_from_normed=True)


def _with_interleaved_delta_nets(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    return _with_delta_nets(spec, keys, interleaved=True)


def _with_delta_nets_and_tower(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    tower = keys.get("vision_config") or {}
    if isinstance(tower, dict):
        # transformers builds no DeepStack, whatever the config says.
        tower = tower | {"deepstack_visual_indexes": ()}
    with_tower = {**keys, "vision_config": tower}
    return vision_config.with_deepstack_tower(_with_delta_nets(spec, keys), with_tower, default_sections=(11, 11, 10))


_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "num_key_value_heads": 4}
_EXPERT_DEFAULTS = {"num_key_value_heads": 2, "moe_intermediate_size": 512, "norm_topk_prob": True}
_MEDIA_IDS = {
    "image_token_id": 248056,
    "video_token_id": 248057,
    "vision_start_token_id": 248053,
    "vision_end_token_id": 248054,
}

QWEN3_5_TEXT = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    classifier_stem="Qwen3_5Text",
    tensor_names=_BODY | _DRAFT,
    # transformers saves the text half of a multimodal model under the names that it had there.
    other_names=nested_names(_BODY),
    draft_prefix="mtp.",
    draft_key="mtp_num_hidden_layers",
    paddle_mlp="up_gate_proj",
    switches={
        "qkv_bias": "attention_bias",
        "output_bias": "attention_bias",
        "qk_norm": True,
        "gated_attention": True,
        "zero_centred_norms": True,
    },
    defaults=_DEFAULTS,
    partial_rope=True,
    has_linear_layers=True,
    with_extras=_with_delta_nets,
    # The published configs name only the end of a text.
    turn_ends=("<|im_end|>",),
)

QWEN3_5_MOE_TEXT = dataclasses.replace(
    QWEN3_5_TEXT,
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    classifier_stem="Qwen3_5MoeText",
    # No layer has a dense MLP, so the configs give no width for one.
    defaults=_DEFAULTS | _EXPERT_DEFAULTS | {"num_experts": 256, "intermediate_size": 512},
    fixed={"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": None},
    expert_keys=_SharedExpertKeys,
)

QWEN3_NEXT = dataclasses.replace(
    QWEN3_5_TEXT,
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    classifier_stem="",
    other_names={},
    draft_key="num_nextn_predict_layers",
    defaults=_DEFAULTS | _EXPERT_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10},
    expert_keys=_SharedExpertKeys,
    with_extras=_with_interleaved_delta_nets,
)


def _multimodal(text: Family, model_type: str, architecture: str) -> Family:
    return dataclasses.replace(
        text,
        model_type=model_type,
        architecture=architecture,
        classifier_stem="",
        tensor_names=nested_names(_BODY) | _DRAFT | DEEPSTACK_TOWER,
        other_names={},
        stacks_experts=True,
        defaults={**text.defaults, **_MEDIA_IDS},
        text_keys=vision_config.text_keys,
        with_extras=_with_delta_nets_and_tower,
    )


QWEN3_5 = _multimodal(QWEN3_5_TEXT, "qwen3_5", "Qwen3_5ForConditionalGeneration")
QWEN3_5_MOE = _multimodal(QWEN3_5_MOE_TEXT, "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration")

"""Defines the vision-language families."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import pydantic

from jaxrl.models.families import vision_config
from jaxrl.models.families.dense import QWEN2, QWEN3, TENSOR_NAMES, nested_names
from jaxrl.models.families.moe import CORRECTION, ERNIE_4_5_MOE, QWEN3_MOE, ErnieKeys


def with_prefix(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {path: prefix + name for path, name in names.items()}


_TOWER = {
    "vision_input/kernel": "patch_embed.proj.weight",
    "vision_input/bias": "patch_embed.proj.bias",
    "vision_input/table": "pos_embed.weight",
    "vision_block_{n}/attention_norm": "blocks.{n}.norm1",
    "vision_block_{n}/mlp_norm": "blocks.{n}.norm2",
    "vision_block_{n}/qkv": "blocks.{n}.attn.qkv",
    "vision_block_{n}/output": "blocks.{n}.attn.proj",
}

_WINDOWED_TOWER = _TOWER | {
    **{f"vision_block_{{n}}/mlp/{part}": f"blocks.{{n}}.mlp.{part}_proj" for part in ("gate", "up", "down")},
    "vision_merger/norm": "merger.ln_q",
    "vision_merger/up": "merger.mlp.0",
    "vision_merger/down": "merger.mlp.2",
}


def _tied_in_either_place(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = vision_config.text_keys(config)
    is_tied = any(level.get("tie_word_embeddings") for level in (config, config.get("text_config") or {}))
    return keys | {"tie_word_embeddings": is_tied}


QWEN2_5_VL = dataclasses.replace(
    QWEN2,
    model_type="qwen2_5_vl",
    architecture="Qwen2_5_VLForConditionalGeneration",
    tensor_names=TENSOR_NAMES | with_prefix("visual.", _WINDOWED_TOWER),
    memory_names=nested_names(TENSOR_NAMES) | with_prefix("model.visual.", _WINDOWED_TOWER),
    paddle_root="model",
    has_older_paddle_names=False,
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80},
    text_keys=_tied_in_either_place,
    with_extras=vision_config.with_windowed_tower,
)

_MERGER = {"norm": "norm", "up": "linear_fc1", "down": "linear_fc2"}
DEEPSTACK_TOWER = with_prefix(
    "model.visual.",
    {
        **_TOWER,
        "vision_block_{n}/up": "blocks.{n}.mlp.linear_fc1",
        "vision_block_{n}/down": "blocks.{n}.mlp.linear_fc2",
        **{f"vision_merger/{part}": f"merger.{name}" for part, name in _MERGER.items()},
        **{f"vision_deepstack_{{n}}/{part}": f"deepstack_merger_list.{{n}}.{name}" for part, name in _MERGER.items()},
    },
)

QWEN3_VL = dataclasses.replace(
    QWEN3,
    model_type="qwen3_vl",
    architecture="Qwen3VLForConditionalGeneration",
    tensor_names=nested_names(TENSOR_NAMES) | DEEPSTACK_TOWER,
    defaults={**QWEN3.defaults, "rope_theta": 5e5},
    has_windows=False,
    text_keys=vision_config.text_keys,
    with_extras=vision_config.with_deepstack_tower,
)


def _with_default_experts(config: Mapping[str, Any]) -> dict[str, Any]:
    keys = vision_config.text_keys(config)
    return {"num_experts": keys.get("num_local_experts", 60)} | keys


QWEN3_VL_MOE = dataclasses.replace(
    QWEN3_MOE,
    model_type="qwen3_vl_moe",
    architecture="Qwen3VLMoeForConditionalGeneration",
    tensor_names=nested_names(QWEN3_MOE.tensor_names) | DEEPSTACK_TOWER,
    stacks_experts=True,
    defaults={"num_key_value_heads": 16, "rope_theta": 5e5, "num_experts_per_tok": 4, "moe_intermediate_size": 1408},
    fixed={"norm_topk_prob": True},
    has_windows=False,
    text_keys=_with_default_experts,
    with_extras=vision_config.with_deepstack_tower,
)


class _ErnieTextKeys(ErnieKeys):
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @pydantic.field_validator(
        "moe_num_experts", "moe_layer_start_index", "moe_layer_end_index", "moe_intermediate_size", mode="before"
    )
    @classmethod
    def _text_value(cls, value: Any, field: pydantic.ValidationInfo) -> Any:
        """Returns the value for text, where the key holds a pair: one for text, one for images and videos."""
        if value is None and field.field_name == "moe_layer_end_index":
            return -1
        if not (isinstance(value, list) and value):
            return value
        if field.field_name in ("moe_num_experts", "moe_layer_start_index") and value[0] != value[-1]:
            raise ValueError("it should be the same for text and images")
        return value[0]

    def is_sparse(self, layer: int) -> bool:
        if self.mlp_layer_types:
            return "sparse" in self.mlp_layer_types[layer : layer + 1]
        return super().is_sparse(layer)


def _resampled_tower(tower: str, *mixer: str) -> dict[str, str]:
    block_mlp = {"vision_block_{n}/up": "blocks.{n}.mlp.fc1", "vision_block_{n}/down": "blocks.{n}.mlp.fc2"}
    resampler = {"vision_resampler/output": "mlp", "vision_resampler/output_norm": "after_norm"} | {
        f"vision_resampler/{axis}/{part}": f"{axis}_linear.{name}"
        for axis in ("spatial", "temporal")
        for part, name in zip(("up", "down", "norm"), mixer, strict=True)
    }
    blocks = _TOWER | block_mlp | {"vision_resampler/norm": "ln"}
    return with_prefix(tower, blocks) | with_prefix("model.resampler_model.", resampler)


def _modality_in_memory(module: str, name: str) -> dict[str, str]:
    layer = f"layer_{{n}}/{module}"
    return {
        **{f"{layer}/experts/{part}": f"{name}.experts.{{e}}.{part}_proj" for part in ("gate", "up", "down")},
        f"{layer}/router/weight": f"{name}.gate.weight",
        f"{layer}/router/correction": f"{name}.gate.moe_statics.e_score_correction_bias",
    }


_ERNIE_TEXT = {
    **ERNIE_4_5_MOE.tensor_names,
    # Files number the visual experts after those for text, and give the two routers' biases as one tensor.
    **{
        path.replace("/mlp/", "/visual_mlp/"): name
        for path, name in ERNIE_4_5_MOE.tensor_names.items()
        if "{e}" in name
    },
    "layer_{n}/visual_mlp/router/weight": "model.layers.{n}.mlp.gate.weight_1",
    "layer_{n}/visual_mlp/router/correction": ERNIE_4_5_MOE.tensor_names[CORRECTION],
}
_ERNIE_TEXT_IN_MEMORY = {
    **_ERNIE_TEXT,
    **_modality_in_memory("mlp", "model.layers.{n}.mlp.text_moe"),
    **_modality_in_memory("visual_mlp", "model.layers.{n}.mlp.vision_moe"),
}

ERNIE_4_5_VL = dataclasses.replace(
    ERNIE_4_5_MOE,
    model_type="ernie4_5_vl_moe",
    architecture="Ernie4_5_VLMoeForConditionalGeneration",
    tensor_names=_ERNIE_TEXT | _resampled_tower("model.vision_model.", "0", "2", "3"),
    memory_names=nested_names(_ERNIE_TEXT_IN_MEMORY) | _resampled_tower("model.vision_tower.", "fc1", "fc2", "ln"),
    transposed=r"router/weight$",
    bare_tower="vision_model.",
    has_older_paddle_names=False,
    expert_keys=_ErnieTextKeys,
    text_keys=vision_config.text_keys,
    with_extras=vision_config.with_resampled_tower,
)

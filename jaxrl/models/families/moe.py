"""Defines the mixture-of-experts families."""

import dataclasses
from typing import Literal

import pydantic
from pydantic import AliasChoices, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.models.families.dense import ERNIE_4_5, QWEN3, TENSOR_NAMES
from jaxrl.models.families.family import ExpertKeys, Family
from jaxrl.models.spec import ExpertsSpec

_PROJECTIONS = ("gate", "up", "down")
_SPARSE_NAMES = {
    **TENSOR_NAMES,
    "layer_{n}/mlp/router": "model.layers.{n}.mlp.gate",
    **{f"layer_{{n}}/mlp/experts/{part}": f"model.layers.{{n}}.mlp.experts.{{e}}.{part}_proj" for part in _PROJECTIONS},
    **{f"layer_{{n}}/mlp/shared/{part}": f"model.layers.{{n}}.mlp.shared_experts.{part}_proj" for part in _PROJECTIONS},
}
CORRECTION = "layer_{n}/mlp/router/correction"


class Qwen3Keys(ExpertKeys):
    num_experts: PositiveInt = pydantic.Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[int] | None = None

    def spec(self) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.num_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            norm_floor=0.0 if self.norm_topk_prob else None,
        )

    def is_sparse(self, layer: int) -> bool:
        return layer not in (self.mlp_only_layers or ()) and (layer + 1) % self.decoder_sparse_step == 0


class ErnieKeys(ExpertKeys):
    moe_num_experts: PositiveInt = 64
    moe_k: PositiveInt = 6
    moe_intermediate_size: PositiveInt = 1536
    moe_num_shared_experts: NonNegativeInt = 2
    moe_norm_min: float = 1e-12
    moe_layer_start_index: int = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: PositiveInt = 1
    use_bias: Literal[False] | None = False
    """True is refused, since it would give the output matrix a bias too. No published model sets it."""

    def spec(self) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.moe_num_experts,
            top_k=self.moe_k,
            width=self.moe_intermediate_size,
            shared_width=self.moe_num_shared_experts * self.moe_intermediate_size,
            corrected=True,
            norm_floor=self.moe_norm_min,
        )

    def is_sparse(self, layer: int) -> bool:
        last = layer if self.moe_layer_end_index == -1 else self.moe_layer_end_index
        return self.moe_layer_start_index <= layer <= last and (layer + 1) % self.moe_layer_interval == 0


class _GlmKeys(ExpertKeys):
    n_routed_experts: PositiveInt = 128
    num_experts_per_tok: PositiveInt = 8
    moe_intermediate_size: PositiveInt = 1408
    n_shared_experts: NonNegativeInt = 1
    n_group: PositiveInt = 1
    topk_group: PositiveInt = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: PositiveFloat = 1.0
    first_k_dense_replace: NonNegativeInt = 1
    draft_layers: int = pydantic.Field(1, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers"))

    def spec(self) -> ExpertsSpec:
        return ExpertsSpec(
            count=self.n_routed_experts,
            top_k=self.num_experts_per_tok,
            width=self.moe_intermediate_size,
            shared_width=self.n_shared_experts * self.moe_intermediate_size,
            sigmoid=True,
            corrected=True,
            norm_floor=1e-20 if self.norm_topk_prob else None,
            groups=self.n_group,
            top_groups=self.topk_group,
            scale=self.routed_scaling_factor,
        )

    def is_sparse(self, layer: int) -> bool:
        return layer >= self.first_k_dense_replace


QWEN3_MOE = dataclasses.replace(
    QWEN3,
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    tensor_names=_SPARSE_NAMES,
    defaults={"num_key_value_heads": 4},
    fixed={"max_window_layers": 0, "layer_types": None},
    paddle_mlp="up_gate_proj",
    expert_keys=Qwen3Keys,
)

ERNIE_4_5_MOE = dataclasses.replace(
    ERNIE_4_5,
    model_type="ernie4_5_moe",
    architecture="Ernie4_5_MoeForCausalLM",
    tensor_names=_SPARSE_NAMES | {CORRECTION: "model.layers.{n}.mlp.moe_statics.e_score_correction_bias"},
    memory_names={CORRECTION: "model.layers.{n}.mlp.gate.moe_statics.e_score_correction_bias"},
    correction_is_row=True,
    unused=r"model\.mtp_",
    defaults={**ERNIE_4_5.defaults, "num_key_value_heads": 4, "head_dim": None},
    expert_keys=ErnieKeys,
)

GLM_4_5 = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    tensor_names=_SPARSE_NAMES
    | {
        CORRECTION: "model.layers.{n}.mlp.gate.e_score_correction_bias",
        "layer_{n}/embed_norm": "model.layers.{n}.enorm",
        "layer_{n}/state_norm": "model.layers.{n}.hnorm",
        "layer_{n}/merge": "model.layers.{n}.eh_proj",
        "layer_{n}/norm": "model.layers.{n}.shared_head.norm",
    },
    switches={"qkv_bias": "attention_bias", "qk_norm": "use_qk_norm"},
    defaults={"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5},
    paddle_mlp="up_gate_proj",
    partial_rope=True,
    expert_keys=_GlmKeys,
)

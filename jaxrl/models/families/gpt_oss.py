"""Defines gpt-oss, a mixture of experts with attention sinks and a window in every other layer."""

import functools
from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import AliasChoices, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.dense import TENSOR_NAMES, in_layers
from jaxrl.models.families.family import ExpertKeys, Family
from jaxrl.models.families.rope_config import rope_keys
from jaxrl.models.families.sliding import WINDOW_BY_LAYER_TYPE, with_full_layers
from jaxrl.models.layers.moe import SIGMOID_GAIN
from jaxrl.models.spec import ExpertsSpec

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_LAYER_NAMES = {
    "attention/sinks": "self_attn.sinks",
    "mlp/router": "mlp.router",
    **{f"mlp/experts/{part}": f"mlp.experts.{{e}}.{part}_proj" for part in ("gate", "up", "down")},
}


class _GptOssKeys(ExpertKeys):
    num_local_experts: PositiveInt = pydantic.Field(
        128, validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt = 4
    intermediate_size: PositiveInt
    swiglu_limit: PositiveFloat = 7.0
    swiglu_alpha: float = SIGMOID_GAIN

    def spec(self) -> ExpertsSpec:
        if self.swiglu_alpha != SIGMOID_GAIN:
            raise ModelError(f"swiglu_alpha is {self.swiglu_alpha}; it should be {SIGMOID_GAIN}.")
        return ExpertsSpec(
            count=self.num_local_experts,
            top_k=self.num_experts_per_tok,
            width=self.intermediate_size,
            # A softmax over the chosen logits equals one over all of them, renormalised.
            norm_floor=0.0,
            clamp=self.swiglu_limit,
            has_biases=True,
        )

    def is_sparse(self, layer: int) -> bool:
        return True


def _with_default_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    return {**config, "rope_parameters": rope_keys(config) or _DEFAULT_ROPE}


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    tensor_names=TENSOR_NAMES | in_layers(_LAYER_NAMES),
    stacks_experts=True,
    interleaves_experts=True,
    paddle_mlp="up_gate_proj",
    switches={"qkv_bias": "attention_bias", "output_bias": "attention_bias", "has_sinks": True},
    defaults={
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "attention_bias": True,
    },
    fixed=WINDOW_BY_LAYER_TYPE,
    expert_keys=_GptOssKeys,
    has_windows=True,
    text_keys=_with_default_rope,
    with_extras=functools.partial(with_full_layers, period=2),
    # `<|end|>` closes only a channel, such as the analysis before the answer.
    turn_ends=("<|call|>", "<|return|>"),
)

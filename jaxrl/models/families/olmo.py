"""Defines OLMo 2 and OLMo 3, which norm what attention and the MLP return rather than what they are given."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxrl.models.families.dense import TENSOR_NAMES
from jaxrl.models.families.family import Family
from jaxrl.models.families.rope_config import rope_keys
from jaxrl.models.families.sliding import WINDOW_BY_LAYER_TYPE, with_rope_by_layer_type, with_sliding_layers

OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    tensor_names=TENSOR_NAMES
    | {
        "layer_{n}/attention_output_norm": "model.layers.{n}.post_attention_layernorm",
        "layer_{n}/mlp_output_norm": "model.layers.{n}.post_feedforward_layernorm",
    },
    switches={
        "qkv_bias": "attention_bias",
        "output_bias": "attention_bias",
        "qk_norm": True,
        "qk_norm_spans_heads": True,
        "input_norms": False,
        "output_norms": True,
    },
    defaults={"rms_norm_eps": 1e-5},
)


def _olmo3_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    return with_rope_by_layer_type(config, rope_keys(config).get("rope_theta"))


OLMO3 = dataclasses.replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={**OLMO2.defaults, "rope_theta": 5e5, "sliding_window": 4096},
    fixed=WINDOW_BY_LAYER_TYPE,
    has_windows=True,
    text_keys=_olmo3_keys,
    with_extras=functools.partial(with_sliding_layers, period=4),
    turn_ends=("<|im_end|>",),
)

"""Defines the family of Phi-3, Phi-3.5 and Phi-4, whose projections are fused."""

from collections.abc import Mapping
from typing import Any

from jaxrl.models.families.dense import TENSOR_NAMES
from jaxrl.models.families.family import WINDOW_IN_ALL_LAYERS, Family
from jaxrl.models.families.rope_config import rope_keys


def _with_long_rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gathers LongRoPE's keys. Early files call it `su` or `yarn`, and the original context lies at the top level."""
    rope = rope_keys(config)
    if rope.get("rope_type", rope.get("type")) not in ("su", "yarn", "longrope"):
        return dict(config)
    context = config.get("original_max_position_embeddings", 4096)
    return {**config, "rope_scaling": rope | {"rope_type": "longrope", "original_max_position_embeddings": context}}


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    tensor_names=TENSOR_NAMES
    | {
        "layer_{n}/attention/qkv": "model.layers.{n}.self_attn.qkv_proj",
        "layer_{n}/mlp/gate_up": "model.layers.{n}.mlp.gate_up_proj",
    },
    switches={"fused_projections": True},
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "sliding_window": None},
    fixed=WINDOW_IN_ALL_LAYERS,
    has_windows=True,
    partial_rope=True,
    text_keys=_with_long_rope_keys,
    turn_ends=("<|end|>", "<|im_end|>"),
)

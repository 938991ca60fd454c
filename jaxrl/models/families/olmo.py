"""Defines OLMo 2 and OLMo 3, which norm what attention and the MLP return rather than what they are given."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import ModelError
from jaxrl.models.families.dense import TENSOR_NAMES
from jaxrl.models.families.family import Family
from jaxrl.models.families.rope_config import rope_keys, rope_spec
from jaxrl.models.spec import ModelSpec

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


def _with_rope_by_layer_type(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves the full layers' RoPE in the usual keys, and puts the sliding layers' in `sliding_rope`.

    Where `config.json` describes only one, its scaling is for the full layers alone.
    """
    rope = rope_keys(config)
    if not rope.keys() & {"full_attention", "sliding_attention"}:
        return {**config, "sliding_rope": {key: rope[key] for key in rope.keys() & {"rope_theta"}}}
    full = rope.get("full_attention")
    return {**config, "rope_scaling": None, "rope_parameters": full, "sliding_rope": rope.get("sliding_attention")}


def _with_sliding_layers(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    """Gives the sliding layers their own RoPE. Unless `layer_types` says otherwise, every fourth layer is full."""
    layer_types = keys.get("layer_types")
    if keys["sliding_window"] is None and (layer_types is None or "sliding_attention" in layer_types):
        raise ModelError("sliding_window is null, but the model has sliding layers.")
    layers = list(spec.layers)
    if layer_types is None:
        layers[3::4] = [dataclasses.replace(layer, window=None) for layer in layers[3::4]]
    sliding_keys = {**keys, "rope_scaling": None, "rope_parameters": keys["sliding_rope"]}
    sliding_rope = rope_spec(sliding_keys, layers[0].head_size, adjacent_pairs=False, partial=False)
    return dataclasses.replace(spec, layers=tuple(layers), sliding_rope=sliding_rope)


OLMO3 = dataclasses.replace(
    OLMO2,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={**OLMO2.defaults, "rope_theta": 5e5, "sliding_window": 4096},
    fixed={"use_sliding_window": True, "max_window_layers": 0},
    has_windows=True,
    text_keys=_with_rope_by_layer_type,
    with_extras=_with_sliding_layers,
    turn_ends=("<|im_end|>",),
)

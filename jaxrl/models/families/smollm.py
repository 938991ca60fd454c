"""Defines SmolLM3: Llama, with some layers that have no RoPE."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.dense import LLAMA
from jaxrl.models.spec import ModelSpec


class _NoRopeConfig(pydantic.BaseModel):
    no_rope_layers: list[bool] | None = None
    """Despite its name, this is true for the layers that have RoPE."""
    no_rope_layer_interval: PositiveInt = 4


def _with_layers_without_rope(spec: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    """Takes RoPE from some layers. Unless `layer_types` says otherwise, only those may have a window."""
    config = _NoRopeConfig.model_validate(keys)
    count = len(spec.layers)
    pattern = config.no_rope_layers or [(index + 1) % config.no_rope_layer_interval != 0 for index in range(count)]
    if len(pattern) < count:
        raise ModelError(f"no_rope_layers has {len(pattern)} entries for {count} layers.")
    layers = []
    for layer, has_rope in zip(spec.layers, pattern, strict=False):
        window = None if has_rope and keys.get("layer_types") is None else layer.window
        layers.append(dataclasses.replace(layer, has_rope=has_rope, window=window))
    return dataclasses.replace(spec, layers=tuple(layers))


SMOLLM3 = dataclasses.replace(
    LLAMA,
    model_type="smollm3",
    architecture="SmolLM3ForCausalLM",
    defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "sliding_window": None},
    fixed={"max_window_layers": 0},
    has_windows=True,
    with_extras=_with_layers_without_rope,
    turn_ends=("<|im_end|>",),
)

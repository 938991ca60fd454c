"""Defines Mistral and Ministral, and Mistral 3, which holds either of them beside a vision tower."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families import vision_config
from jaxrl.models.families.dense import TENSOR_NAMES, nested_names
from jaxrl.models.families.family import WINDOW_IN_ALL_LAYERS, Family
from jaxrl.models.families.sliding import WINDOW_BY_LAYER_TYPE
from jaxrl.models.spec import ModelSpec
from jaxrl.models.trainable import CARRIED

MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    tensor_names=TENSOR_NAMES,
    switches={},
    defaults={"num_key_value_heads": 8},
    # transformers reads a Mistral with `layer_types` as a Ministral.
    fixed=WINDOW_BY_LAYER_TYPE,
    has_windows=True,
)

MINISTRAL = dataclasses.replace(MISTRAL, model_type="ministral", architecture="MinistralForCausalLM")

MINISTRAL3 = dataclasses.replace(
    MISTRAL,
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    defaults={
        **MISTRAL.defaults,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    fixed=WINDOW_IN_ALL_LAYERS,
    grows_queries=True,
)


class _PixtralConfig(pydantic.BaseModel):
    hidden_size: PositiveInt = 1024
    intermediate_size: PositiveInt = 4096
    num_hidden_layers: int = pydantic.Field(default=24, gt=0, le=1000)
    num_channels: PositiveInt = 3
    patch_size: PositiveInt = 14


class _Mistral3Config(pydantic.BaseModel):
    vision_config: _PixtralConfig = _PixtralConfig()
    vision_feature_layer: int | list[int] = -1
    spatial_merge_size: PositiveInt = 2
    multimodal_projector_bias: bool = False


def _inner_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keys of the text model, with the defaults of its own family."""
    keys = vision_config.text_keys(config)
    nested = config.get("text_config") or {}
    inner_type = nested.get("model_type", "mistral")
    if inner_type not in ("mistral", "ministral3"):
        raise ModelError(f"text_config.model_type is {inner_type!r}; it should be 'mistral' or 'ministral3'.")
    inner = MISTRAL if inner_type == "mistral" else MINISTRAL3
    return {**inner.defaults, "tie_word_embeddings": nested.get("tie_word_embeddings", True), **keys}


def _with_carried_tower(text: ModelSpec, keys: Mapping[str, Any]) -> ModelSpec:
    """Lists the tensors of the Pixtral tower and its projector. jaxrl does not run them, but exports need them."""
    config = _Mistral3Config.model_validate(keys)
    shapes = {f"vision_tower.{name}.weight": shape for name, shape in _tower_shapes(config.vision_config).items()}
    shapes |= {f"multi_modal_projector.{name}": shape for name, shape in _projector_shapes(config, text).items()}
    return dataclasses.replace(text, carried=tuple(shapes.items()))


def _tower_shapes(tower: _PixtralConfig) -> dict[str, tuple[int, ...]]:
    width = tower.hidden_size
    block = {
        "attention_norm": (width,),
        **{f"attention.{part}_proj": (width, width) for part in "qkvo"},
        "ffn_norm": (width,),
        "feed_forward.gate_proj": (tower.intermediate_size, width),
        "feed_forward.up_proj": (tower.intermediate_size, width),
        "feed_forward.down_proj": (width, tower.intermediate_size),
    }
    shapes = {"patch_conv": (width, tower.num_channels, tower.patch_size, tower.patch_size), "ln_pre": (width,)}
    for index in range(tower.num_hidden_layers):
        shapes |= {f"transformer.layers.{index}.{name}": shape for name, shape in block.items()}
    return shapes


def _projector_shapes(config: _Mistral3Config, text: ModelSpec) -> dict[str, tuple[int, ...]]:
    width = config.vision_config.hidden_size
    levels = len(config.vision_feature_layer) if isinstance(config.vision_feature_layer, list) else 1
    shapes = {
        "norm.weight": (width,),
        "patch_merger.merging_layer.weight": (width, width * config.spatial_merge_size**2),
        "linear_1.weight": (text.hidden_size, width * levels),
        "linear_2.weight": (text.hidden_size, text.hidden_size),
    }
    if config.multimodal_projector_bias:
        shapes |= {"linear_1.bias": (text.hidden_size,), "linear_2.bias": (text.hidden_size,)}
    return shapes


MISTRAL3 = dataclasses.replace(
    MINISTRAL3,
    model_type="mistral3",
    architecture="Mistral3ForConditionalGeneration",
    tensor_names={path: f"language_model.{name}" for path, name in TENSOR_NAMES.items()} | {CARRIED: "{name}"},
    memory_names=nested_names(TENSOR_NAMES) | {CARRIED: "model.{name}"},
    defaults={},
    text_keys=_inner_keys,
    with_extras=_with_carried_tower,
)

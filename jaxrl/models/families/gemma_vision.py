"""Defines Gemma 3 and Gemma 4 with their vision towers. Defaults are those of transformers."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import AliasChoices, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families import vision_config
from jaxrl.models.families.dense import nested_names
from jaxrl.models.families.family import Family
from jaxrl.models.families.gemma import GEMMA3_TEXT, GEMMA4_TEXT
from jaxrl.models.families.vision_carried import BOUNDS, AudioTowerConfig, pooling_head_shapes
from jaxrl.models.families.vision_config import Keys
from jaxrl.models.families.vision_language import with_prefix
from jaxrl.models.spec import ModelSpec
from jaxrl.models.trainable import CARRIED
from jaxrl.models.vision.spec import MediaTokenIds, VisionBlockSpec, VisionSpec


def _text_keys(text: Family, config: Keys) -> Mapping[str, Any]:
    # Gemma 3's published configs scale RoPE, but leave the length that it scales to the default.
    keys = {"max_position_embeddings": text.defaults["max_position_embeddings"]} | vision_config.text_keys(config)
    # `text_config` names only the end of a text, and the top level the end of a turn too.
    if config.get("eos_token_id") is not None:
        keys["eos_token_id"] = config["eos_token_id"]
    return text.text_keys(keys)


def _text_spec(text: Family, spec: ModelSpec, keys: Keys) -> ModelSpec:
    assert text.with_extras
    return text.with_extras(spec, keys)


def _in_blocks(names: Mapping[str, str]) -> dict[str, str]:
    return {f"vision_block_{{n}}/{path}": f"encoder.layers.{{n}}.{name}" for path, name in names.items()}


class _SiglipConfig(pydantic.BaseModel):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = pydantic.Field(default=12, gt=0, le=1000)
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6
    vision_use_head: bool = True

    def block(self) -> VisionBlockSpec:
        if self.hidden_size % self.num_attention_heads:
            raise ModelError("in vision_config, num_attention_heads does not divide hidden_size.")
        return VisionBlockSpec(
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            heads=self.num_attention_heads,
            activation="tanh_gelu",
            norm_eps=self.layer_norm_eps,
            fused_qkv=False,
        )


def _token_field(default: int, stem: str) -> Any:
    return pydantic.Field(default, validation_alias=AliasChoices(f"{stem}_token_id", f"{stem}_token_index"))


class _SiglipModelConfig(pydantic.BaseModel):
    vision_config: _SiglipConfig | None = None
    mm_tokens_per_image: PositiveInt = 256
    boi_token_id: NonNegativeInt = _token_field(255_999, "boi")
    image_token_id: NonNegativeInt = _token_field(262_144, "image")
    eoi_token_id: NonNegativeInt = _token_field(256_000, "eoi")


def _with_siglip_tower(spec: ModelSpec, keys: Keys) -> ModelSpec:
    text = _text_spec(GEMMA3_TEXT, spec, keys)
    config = _SiglipModelConfig.model_validate(keys)
    tower = config.vision_config or _SiglipConfig()
    side = math.isqrt(config.mm_tokens_per_image)
    if side**2 != config.mm_tokens_per_image or tower.image_size % (side * tower.patch_size):
        raise ModelError(
            f"mm_tokens_per_image is {config.mm_tokens_per_image}, but an image of {tower.image_size} pixels a side "
            f"cannot be cut into so many squares of whole patches of {tower.patch_size}."
        )
    patches_per_side = tower.image_size // tower.patch_size
    vision = VisionSpec(
        blocks=(tower.block(),) * tower.num_hidden_layers,
        rope=None,
        output_size=text.hidden_size,
        image=MediaTokenIds(start=config.boi_token_id, placeholder=config.image_token_id, end=config.eoi_token_id),
        video=None,
        patch_size=tower.patch_size,
        merge=patches_per_side // side,
        step_frames=1,
        patch_kernel="conv2d",
        patch_bias=True,
        position_grid=patches_per_side,
        pooling="normed",
        sizing="square",
        has_coordinates=False,
        template_writes="start",
        margin="\n\n",
    )
    head = pooling_head_shapes(tower.hidden_size, tower.intermediate_size) if tower.vision_use_head else {}
    layers = tuple(dataclasses.replace(layer, sees_whole_images=True) for layer in text.layers)
    # In transformers, only the text model on its own reads `final_logit_softcapping`.
    return dataclasses.replace(text, layers=layers, logit_cap=None, vision=vision, carried=tuple(head.items()))


_ATTENTION = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
}
_SIGLIP = {
    "vision_input/kernel": "embeddings.patch_embedding.weight",
    "vision_input/bias": "embeddings.patch_embedding.bias",
    "vision_input/table": "embeddings.position_embedding.weight",
    **_in_blocks(_ATTENTION | {"output": "self_attn.out_proj", "up": "mlp.fc1", "down": "mlp.fc2"}),
    **_in_blocks({"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"}),
    "vision_pooler/norm": "post_layernorm",
    CARRIED: "head.{name}",
}
_PROJECTOR = {
    "vision_pooler/pooled_norm": "multi_modal_projector.mm_soft_emb_norm",
    "vision_pooler/matrix": "multi_modal_projector.mm_input_projection_weight",
}

GEMMA3 = dataclasses.replace(
    GEMMA3_TEXT,
    model_type="gemma3",
    architecture="Gemma3ForConditionalGeneration",
    classifier_stem="",
    tensor_names={
        **with_prefix("language_model.", GEMMA3_TEXT.tensor_names),
        **with_prefix("vision_tower.vision_model.", _SIGLIP),
        **_PROJECTOR,
    },
    memory_names={
        **nested_names(GEMMA3_TEXT.tensor_names),
        **with_prefix("model.vision_tower.", _SIGLIP),
        **with_prefix("model.", _PROJECTOR),
    },
    other_names=with_prefix("vision_tower.", _SIGLIP),
    text_keys=functools.partial(_text_keys, GEMMA3_TEXT),
    with_extras=_with_siglip_tower,
)


class _AxialRopeConfig(pydantic.BaseModel):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: PositiveFloat = 100.0


class _Gemma4TowerConfig(pydantic.BaseModel):
    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = pydantic.Field(default=16, gt=0, le=1000)
    num_attention_heads: PositiveInt = 12
    num_key_value_heads: PositiveInt = 12
    head_dim: int = pydantic.Field(default=64, gt=0, multiple_of=4)
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _AxialRopeConfig | None = None
    pooling_kernel_size: PositiveInt = 3
    patch_size: PositiveInt = 16
    position_embedding_size: PositiveInt = 10_240
    use_clipped_linears: bool = False
    standardize: bool = False

    def block(self) -> VisionBlockSpec:
        heads = self.num_attention_heads
        if self.num_key_value_heads != heads or heads * self.head_dim != self.hidden_size:
            raise ModelError(
                "in vision_config, num_key_value_heads and num_attention_heads should both be hidden_size / head_dim."
            )
        return VisionBlockSpec(
            hidden_size=self.hidden_size,
            mlp_size=self.intermediate_size,
            heads=heads,
            activation="geglu",
            norm_eps=self.rms_norm_eps,
            rms_norm=True,
            fused_qkv=False,
            has_biases=False,
            head_norms=True,
            output_norms=True,
            pairs_within_halves=True,
            clips_projections=self.use_clipped_linears,
        )

    def spec(self, output_size: int, image: MediaTokenIds) -> VisionSpec:
        theta = (self.rope_parameters or _AxialRopeConfig()).rope_theta
        return VisionSpec(
            blocks=(self.block(),) * self.num_hidden_layers,
            rope=vision_config.axial_rope(self.head_dim, theta, columns_first=True),
            output_size=output_size,
            image=image,
            video=None,
            patch_size=self.patch_size,
            merge=self.pooling_kernel_size,
            step_frames=1,
            patch_kernel="channels_last",
            centres_pixels=True,
            axis_positions=self.position_embedding_size,
            pooling="scaled",
            standardises=self.standardize,
            sizing="budget",
            has_coordinates=False,
            template_writes="placeholder",
        )


class _Gemma4TowersConfig(pydantic.BaseModel):
    vision_config: _Gemma4TowerConfig | None = None
    audio_config: AudioTowerConfig | None = None
    boi_token_id: NonNegativeInt = 255_999
    image_token_id: NonNegativeInt = 258_880
    eoi_token_id: NonNegativeInt = 258_882


def _with_gemma4_towers(spec: ModelSpec, keys: Keys) -> ModelSpec:
    text = _text_spec(GEMMA4_TEXT, spec, keys)
    config = _Gemma4TowersConfig.model_validate(keys)
    image = MediaTokenIds(start=config.boi_token_id, placeholder=config.image_token_id, end=config.eoi_token_id)
    vision = config.vision_config.spec(text.hidden_size, image) if config.vision_config else None
    audio = config.audio_config.shapes(text.hidden_size) if config.audio_config else {}
    return dataclasses.replace(text, vision=vision, carried=tuple(audio.items()))


_CLIPPED = _ATTENTION | {"output": "self_attn.o_proj"} | {part: f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_GEMMA4_BLOCK = {
    **{path: f"{name}.linear" for path, name in _CLIPPED.items()},
    **{f"{path}_{bound}": f"{name}.{bound}" for path, name in _CLIPPED.items() for bound in BOUNDS},
    "query_norm": "self_attn.q_norm",
    "key_norm": "self_attn.k_norm",
    "attention_norm": "input_layernorm",
    "attention_output_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_output_norm": "post_feedforward_layernorm",
}
_GEMMA4_TOWER = {
    "vision_input/kernel": "patch_embedder.input_proj.weight",
    "vision_input/axis_tables": "patch_embedder.position_embedding_table",
    **_in_blocks(_GEMMA4_BLOCK),
    "vision_pooler/std_bias": "std_bias",
    "vision_pooler/std_scale": "std_scale",
}

GEMMA4 = dataclasses.replace(
    GEMMA4_TEXT,
    model_type="gemma4",
    architecture="Gemma4ForConditionalGeneration",
    tensor_names={
        **nested_names(GEMMA4_TEXT.tensor_names),
        **with_prefix("model.vision_tower.", _GEMMA4_TOWER),
        "vision_pooler/output": "model.embed_vision.embedding_projection",
        CARRIED: "model.{name}",
    },
    text_keys=functools.partial(_text_keys, GEMMA4_TEXT),
    with_extras=_with_gemma4_towers,
)

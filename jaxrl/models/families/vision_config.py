"""Reads vision towers and multimodal RoPE from `config.json`. Defaults are those of transformers."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic import AliasChoices, NonNegativeInt, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.families.rope_config import rope_keys
from jaxrl.models.rope import RopeSpec
from jaxrl.models.spec import LayerSpec, ModelSpec
from jaxrl.models.vision.spec import MediaTokenIds, VisionBlockSpec, VisionSpec

Keys = Mapping[str, Any]
_TIME, _ROW, _COLUMN = range(3)


def text_keys(config: Keys) -> dict[str, Any]:
    """Returns the decoder's keys, from the top level and from `text_config`.

    The `tie_word_embeddings` in `text_config` cannot be trusted, and is left out.
    """
    nested = config.get("text_config") or {}
    if not isinstance(nested, dict):
        raise ModelError(f"text_config is {nested!r}; it should be an object.")
    return {**config, **{key: value for key, value in nested.items() if key != "tie_word_embeddings"}}


def axial_rope(head_size: int, theta: float, *, columns_first: bool = False) -> RopeSpec:
    """Returns a tower's RoPE: a patch's row turns half of the pairs of channels, and its column the rest."""
    pairs = head_size // 4
    frequencies = tuple((theta ** (-np.arange(pairs) / pairs)).tolist())
    axes = (0,) * pairs + (1,) * pairs
    return RopeSpec(frequencies=2 * frequencies, axes=axes[::-1] if columns_first else axes)


class _TowerConfig(pydantic.BaseModel):
    depth: int = pydantic.Field(default=32, gt=0, le=1000)
    num_heads: PositiveInt = 16
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    patch_size: PositiveInt = 14
    spatial_merge_size: PositiveInt = 2
    temporal_patch_size: PositiveInt = 2
    in_channels: Literal[3] = 3
    rope_parameters: dict[str, Any] | None = None

    def spec(
        self, output_size: int, block: Keys, image: MediaTokenIds, video: MediaTokenIds, **fields: Any
    ) -> VisionSpec:
        if self.hidden_size % (4 * self.num_heads):
            raise ModelError("the heads in vision_config should have a size that is a multiple of 4.")
        theta = (self.rope_parameters or {}).get("rope_theta", 10_000)
        template = VisionBlockSpec(
            hidden_size=self.hidden_size, mlp_size=self.intermediate_size, heads=self.num_heads, **block
        )
        blocks = tuple(
            dataclasses.replace(template, is_windowed=self.is_windowed(index)) for index in range(self.depth)
        )
        return VisionSpec(
            blocks=blocks,
            rope=axial_rope(self.hidden_size // self.num_heads, float(theta)),
            output_size=output_size,
            image=image,
            video=video,
            patch_size=self.patch_size,
            merge=self.spatial_merge_size,
            step_frames=self.temporal_patch_size,
            **fields,
        )

    def is_windowed(self, block: int) -> bool:
        return False


class _WindowedTowerConfig(_TowerConfig):
    hidden_size: PositiveInt = 3584
    intermediate_size: PositiveInt = 3420
    hidden_act: Literal["silu", "swish"] = "silu"
    window_size: PositiveInt = 112
    fullatt_block_indexes: tuple[int, ...] = (7, 15, 23, 31)
    tokens_per_second: PositiveFloat = 4

    def is_windowed(self, block: int) -> bool:
        return block not in self.fullatt_block_indexes


class _DeepStackTowerConfig(_TowerConfig):
    depth: int = pydantic.Field(default=27, gt=0, le=1000)
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = (8, 16, 24)


class _ResampledTowerConfig(_TowerConfig):
    hidden_size: PositiveInt = 1280
    intermediate_size: PositiveInt = 5120
    hidden_act: Literal["quick_gelu"] = "quick_gelu"
    temporal_merge_size: Literal[2] = 2
    mlp_ratio: PositiveFloat | None = None
    rms_norm_eps: PositiveFloat = 1e-6


class _QwenIdsConfig(pydantic.BaseModel):
    image_token_id: NonNegativeInt = 151655
    video_token_id: NonNegativeInt = 151656
    vision_start_token_id: NonNegativeInt = 151652
    vision_end_token_id: NonNegativeInt = 151653

    def tokens(self) -> tuple[MediaTokenIds, MediaTokenIds]:
        image = MediaTokenIds(
            start=self.vision_start_token_id, placeholder=self.image_token_id, end=self.vision_end_token_id
        )
        return image, dataclasses.replace(image, placeholder=self.video_token_id)


class _WindowedConfig(_QwenIdsConfig):
    vision_config: _WindowedTowerConfig = _WindowedTowerConfig()


class _DeepStackConfig(_QwenIdsConfig):
    vision_config: _DeepStackTowerConfig = _DeepStackTowerConfig()


class _ResampledConfig(pydantic.BaseModel):
    vision_config: _ResampledTowerConfig = _ResampledTowerConfig()
    temporal_conv_size: Literal[2] = 2
    image_token_id: NonNegativeInt = pydantic.Field(
        100295, validation_alias=AliasChoices("image_token_id", "im_patch_id")
    )
    # In Baidu's own form, a video has the placeholder of an image.
    video_token_id: NonNegativeInt = pydantic.Field(
        103367, validation_alias=AliasChoices("video_token_id", "im_patch_id")
    )
    image_start_token_id: NonNegativeInt = 101304
    image_end_token_id: NonNegativeInt = 101305
    video_start_token_id: NonNegativeInt = 101306
    video_end_token_id: NonNegativeInt = 101307
    moe_intermediate_size: tuple[PositiveInt, PositiveInt] = (1536, 512)


def with_windowed_tower(text: ModelSpec, keys: Keys) -> ModelSpec:
    """Adds Qwen2.5-VL's tower, most of whose blocks attend within windows."""
    config = _WindowedConfig.model_validate(keys)
    tower = config.vision_config
    vision = tower.spec(
        text.hidden_size,
        {"activation": "swiglu", "rms_norm": True},
        *config.tokens(),
        window=max(tower.window_size // tower.spatial_merge_size // tower.patch_size, 1),
        time="seconds",
        positions_per_second=tower.tokens_per_second,
    )
    return _with_tower(text, vision, keys, (16, 24, 24), _in_blocks)


def with_deepstack_tower(text: ModelSpec, keys: Keys, default_sections: tuple[int, ...] = (24, 20, 20)) -> ModelSpec:
    """Adds Qwen3-VL's tower, which also feeds the decoder's first layers (DeepStack)."""
    config = _DeepStackConfig.model_validate(keys)
    tower = config.vision_config
    if any(block >= tower.depth for block in tower.deepstack_visual_indexes):
        raise ModelError(f"deepstack_visual_indexes should lie below the tower's depth, {tower.depth}.")
    vision = tower.spec(
        text.hidden_size,
        {"activation": "tanh_gelu"},
        *config.tokens(),
        patch_bias=True,
        position_grid=math.isqrt(tower.num_position_embeddings),
        deepstack=tower.deepstack_visual_indexes,
        time="captions",
    )
    return _with_tower(text, vision, keys, default_sections, _interleaved)


def with_resampled_tower(text: ModelSpec, keys: Keys) -> ModelSpec:
    """Adds ERNIE 4.5 VL's tower, which ends in a resampler, and the decoder's visual experts."""
    config = _ResampledConfig.model_validate(keys)
    tower = config.vision_config
    if tower.mlp_ratio and "intermediate_size" not in tower.model_fields_set:
        tower = tower.model_copy(update={"intermediate_size": int(tower.mlp_ratio * tower.hidden_size)})
    vision = tower.spec(
        text.hidden_size,
        {"activation": "quick_gelu", "norm_eps": tower.rms_norm_eps},
        MediaTokenIds(
            start=config.image_start_token_id, placeholder=config.image_token_id, end=config.image_end_token_id
        ),
        MediaTokenIds(
            start=config.video_start_token_id, placeholder=config.video_token_id, end=config.video_end_token_id
        ),
        patch_kernel="channels_first",
        resampler_eps=text.norm_eps,
    )
    layers = tuple(_with_visual_experts(layer, config.moe_intermediate_size[1]) for layer in text.layers)
    return _with_tower(dataclasses.replace(text, layers=layers), vision, keys, (22, 22, 20), _time_last)


def _with_visual_experts(layer: LayerSpec, width: int) -> LayerSpec:
    if layer.experts is None:
        return layer
    return dataclasses.replace(layer, visual_experts=dataclasses.replace(layer.experts, width=width, shared_width=0))


class _SectionsConfig(pydantic.BaseModel):
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt]


def _with_tower(
    text: ModelSpec,
    vision: VisionSpec,
    keys: Keys,
    default_sections: tuple[int, ...],
    axes_of: Callable[..., list[int]],
) -> ModelSpec:
    """Returns the text model with the tower and with multimodal RoPE.

    `axes_of` says which coordinate rotates each pair of channels, given their number and `mrope_section`.
    """
    sections = _SectionsConfig.model_validate({"mrope_section": default_sections} | rope_keys(keys)).mrope_section
    pairs = len(text.rope.frequencies)
    axes = axes_of(pairs, *sections)
    if len(axes) != pairs:
        raise ModelError(f"mrope_section is {list(sections)}, which does not fit heads of {pairs} pairs of channels.")
    return dataclasses.replace(text, rope=dataclasses.replace(text.rope, axes=tuple(axes)), vision=vision)


def _in_blocks(pairs: int, time: int, row: int, column: int) -> list[int]:
    return [_TIME] * time + [_ROW] * row + [_COLUMN] * column


def _interleaved(pairs: int, time: int, row: int, column: int) -> list[int]:
    return [pair % 3 if pair < 3 * (0, row, column)[pair % 3] else _TIME for pair in range(pairs)]


def _time_last(pairs: int, row: int, column: int, time: int) -> list[int]:
    return [_ROW, _COLUMN] * row + [_TIME] * time if row == column else []

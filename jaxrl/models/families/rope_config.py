"""Reads RoPE frequencies from `config.json`, in its old spelling (`rope_scaling`) or new (`rope_parameters`)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pydantic
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from jaxrl.errors import ModelError
from jaxrl.models.rope import RopeSpec


class _RopeConfig(pydantic.BaseModel):
    rope_type: Literal["default", "mrope", "linear", "llama3", "yarn", "longrope", "proportional"] = pydantic.Field(
        "default", validation_alias=pydantic.AliasChoices("rope_type", "type")
    )
    rope_theta: float = pydantic.Field(default=10_000.0, gt=1)
    partial_rotary_factor: float = pydantic.Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    attention_factor: float | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []
    llama_4_scaling_beta: NonNegativeFloat = 0.0


def rope_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the object that describes RoPE, under either spelling."""
    keys = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(keys, dict):
        raise ModelError(f"rope_scaling or rope_parameters is {keys!r}; it should be an object.")
    return keys


def rope_spec(
    config: Mapping[str, Any], head_size: int, *, adjacent_pairs: bool, partial: bool, grows_queries: bool = False
) -> RopeSpec:
    top_level = {
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    nested = rope_keys(config)
    if any(isinstance(value, dict) for value in nested.values()):
        raise ModelError("rope_parameters differ by kind of layer, which is not supported.")
    keys = {key: value for key, value in {**top_level, **nested}.items() if value is not None}
    rope = _RopeConfig.model_validate(keys)
    if rope.rope_type == "proportional":
        return dataclasses.replace(_proportional(rope, head_size), adjacent_pairs=adjacent_pairs)
    if rope.partial_rotary_factor < 1 and not partial:
        raise ModelError(f"partial_rotary_factor is {rope.partial_rotary_factor}, but this family turns whole heads.")
    head_size = int(head_size * rope.partial_rotary_factor)
    frequencies = rope.rope_theta ** (-np.arange(0, head_size, 2) / head_size)
    if rope.rope_type in ("default", "mrope"):
        spec = RopeSpec(frequencies=tuple(frequencies.tolist()))
    elif rope.rope_type == "longrope":
        spec = _long_rope(rope, frequencies, config.get("max_position_embeddings"))
    else:
        spec = _interpolated(rope, frequencies, head_size)
    if grows_queries and rope.llama_4_scaling_beta:
        if rope.original_max_position_embeddings is None:
            raise ModelError("llama_4_scaling_beta needs original_max_position_embeddings.")
        period = rope.original_max_position_embeddings
        spec = dataclasses.replace(spec, query_growth=rope.llama_4_scaling_beta, growth_period=period)
    return dataclasses.replace(spec, adjacent_pairs=adjacent_pairs)


def _proportional(rope: _RopeConfig, head_size: int) -> RopeSpec:
    """Pairs the channels across the whole head, unlike partial RoPE, and leaves the slowest pairs unturned."""
    frequencies = rope.rope_theta ** (-np.arange(0, head_size, 2) / head_size) / (rope.factor or 1)
    frequencies[int(rope.partial_rotary_factor * head_size // 2) :] = 0
    return RopeSpec(frequencies=tuple(frequencies.tolist()))


def _long_rope(rope: _RopeConfig, frequencies: np.ndarray, longest: int | None) -> RopeSpec:
    """Returns LongRoPE's rotation for sequences within the original context (arXiv:2402.13753).

    Beyond it, all of a sequence's frequencies change. Its cached keys would go stale, and a token's log-prob would
    depend on how many tokens follow it.
    """
    context = rope.original_max_position_embeddings
    if not (context and context > 1 and longest):
        raise ModelError("longrope scaling needs max_position_embeddings and original_max_position_embeddings.")
    if not len(rope.short_factor) == len(rope.long_factor) == len(frequencies):
        raise ModelError(f"longrope scaling needs {len(frequencies)} numbers in short_factor and in long_factor.")
    stretch = max(rope.factor or longest / context, 1)
    return RopeSpec(
        frequencies=tuple((frequencies / rope.short_factor).tolist()),
        amplitude=rope.attention_factor or math.sqrt(1 + math.log(stretch) / math.log(context)),
        max_length=None if rope.short_factor == rope.long_factor else context,
    )


def _interpolated(rope: _RopeConfig, frequencies: np.ndarray, head_size: int) -> RopeSpec:
    """Applies linear, Llama 3 or YaRN scaling."""
    factor = rope.factor
    context = rope.original_max_position_embeddings
    if factor is None or context is None:
        raise ModelError(f"{rope.rope_type} RoPE scaling needs factor and original_max_position_embeddings.")
    # Each kind of scaling slows every frequency by `factor`, to a degree between 0 and 1.
    degree = np.ones_like(frequencies)
    amplitude = 1.0
    if rope.rope_type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        degree = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1, 0])
    elif rope.rope_type == "yarn":
        degree = _yarn_degree(rope, context, head_size)
        amplitude = _yarn_amplitude(rope, factor)
    scaled = frequencies * (1 - degree + degree / factor)
    return RopeSpec(frequencies=tuple(scaled.tolist()), amplitude=amplitude)


def _yarn_degree(rope: _RopeConfig, context: int, head_size: int) -> np.ndarray:
    """Returns how far YaRN scales each pair of channels, from 0 to 1 (arXiv:2309.00071).

    It is a ramp between the pairs that turn `beta_fast` and `beta_slow` times over the context.
    """
    turns = np.array([rope.beta_fast or 32, rope.beta_slow or 1])
    start, end = head_size * np.log(context / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))
    if rope.truncate:
        start = math.floor(start)
        end = math.ceil(end)
    start = max(start, 0)
    end = min(end, head_size - 1)
    return np.clip((np.arange(head_size // 2) - start) / (end - start or 0.001), 0, 1)


def _yarn_amplitude(rope: _RopeConfig, factor: float) -> float:
    if rope.attention_factor is not None:
        return rope.attention_factor
    growth = 0.1 * math.log(max(factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth

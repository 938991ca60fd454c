"""Reads the configs of families whose sliding layers alternate with full ones, and may have a RoPE of their own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxrl.errors import ModelError
from jaxrl.models.families.rope_config import rope_keys, rope_spec
from jaxrl.models.spec import ModelSpec

WINDOW_BY_LAYER_TYPE = {"use_sliding_window": True, "max_window_layers": 0}
"""The `fixed` keys of a family in which every layer slides, unless `layer_types` says otherwise."""


def with_rope_by_layer_type(config: Mapping[str, Any], sliding_theta: Any) -> dict[str, Any]:
    """Leaves the full layers' RoPE in the usual keys, and puts the sliding layers' in `sliding_rope`.

    Where `config.json` describes only one, its scaling is for the full layers alone.
    """
    rope = rope_keys(config)
    sliding_base = {} if sliding_theta is None else {"rope_theta": sliding_theta}
    if not rope.keys() & {"full_attention", "sliding_attention"}:
        return {**config, "sliding_rope": sliding_base}
    sliding = rope.get("sliding_attention") or {}
    if not isinstance(sliding, dict):
        raise ModelError(f"rope_parameters.sliding_attention is {sliding!r}; it should be an object.")
    full = rope.get("full_attention")
    return {**config, "rope_scaling": None, "rope_parameters": full, "sliding_rope": sliding_base | sliding}


def with_full_layers(spec: ModelSpec, keys: Mapping[str, Any], period: int) -> ModelSpec:
    """Takes the window from one layer in `period`, unless `layer_types` says which are full."""
    if keys.get("layer_types") is not None:
        return spec
    layers = list(spec.layers)
    full = slice(period - 1, None, period)
    layers[full] = [dataclasses.replace(layer, window=None) for layer in layers[full]]
    return dataclasses.replace(spec, layers=tuple(layers))


def with_sliding_layers(spec: ModelSpec, keys: Mapping[str, Any], period: int) -> ModelSpec:
    """Gives the sliding layers their own RoPE. Unless `layer_types` says otherwise, one layer in `period` is full."""
    layer_types = keys.get("layer_types")
    if keys["sliding_window"] is None and (layer_types is None or "sliding_attention" in layer_types):
        raise ModelError("sliding_window is null, but the model has sliding layers.")
    sliding_keys = {**keys, "rope_scaling": None, "rope_parameters": keys["sliding_rope"]}
    sliding_rope = rope_spec(sliding_keys, spec.layers[0].head_size, adjacent_pairs=False, partial=False)
    return dataclasses.replace(with_full_layers(spec, keys, period), sliding_rope=sliding_rope)

"""Reads how a model's files are quantised from `quantization_config` in its `config.json`."""

from collections.abc import Mapping
from typing import Any, Literal

import pydantic
from pydantic import PositiveInt

from jaxrl.errors import ModelError

QUANTISATION_KEY = "quantization_config"


class Fp8Config(pydantic.BaseModel):
    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    """The rows and columns that share a scale; None if a whole matrix does."""


def fp8_config(keys: Mapping[str, Any]) -> Fp8Config | None:
    """Returns None for files that are unquantised or in MXFP4, which has no settings. Raises for other methods."""
    settings = keys.get(QUANTISATION_KEY)
    if not settings:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else None
    if method == "mxfp4":
        return None
    if method != "fp8":
        raise ModelError(
            f"{QUANTISATION_KEY} has quant_method {method!r}, and the only quantised files that jaxrl reads are "
            "'fp8' and 'mxfp4'. Use the original model."
        )
    return Fp8Config.model_validate(settings)

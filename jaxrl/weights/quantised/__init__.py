"""Expands the quantised matrices of published checkpoints, as far as they are read."""

from collections.abc import Mapping
from pathlib import Path

from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.quantised.fp8 import without_fp8
from jaxrl.weights.quantised.mxfp4 import without_mxfp4


def dequantised(tensors: Mapping[str, LazyTensor], folder: Path) -> dict[str, LazyTensor]:
    """Returns a folder's tensors as the unquantised model would have them."""
    return without_mxfp4(without_fp8(tensors, folder), folder)

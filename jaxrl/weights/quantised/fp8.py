"""Expands FP8 matrices: each code is multiplied by its scale."""

import math
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxrl.errors import ModelError
from jaxrl.models.families import describe
from jaxrl.models.families.quantisation_config import QUANTISATION_KEY, Fp8Config, fp8_config
from jaxrl.weights.folders import read_json
from jaxrl.weights.lazy import Index, LazyTensor

FP8 = np.dtype(jnp.float8_e4m3fn)
_SCALE_SUFFIX = "_scale_inv"


def without_fp8(tensors: Mapping[str, LazyTensor], folder: Path) -> dict[str, LazyTensor]:
    """Returns a folder's tensors with each FP8 matrix in float32, and without the scales."""
    quantised = [name for name, tensor in tensors.items() if tensor.dtype == FP8]
    result = dict(tensors)
    if not quantised:
        return result
    block = _read_config(folder / "config.json", quantised[0]).weight_block_size
    for name in quantised:
        scales = result.pop(name + _SCALE_SUFFIX, None)
        if scales is None:
            raise ModelError(f"{folder}: {name} is FP8, but {name}{_SCALE_SUFFIX} is missing.")
        result[name] = _expanded(tensors[name], scales, block, f"{folder}: {name}")
        # Only engines that also quantise their activations have a use for this.
        result.pop(f"{name.removesuffix('.weight')}.activation_scale", None)
    return result


def _read_config(file: Path, example: str) -> Fp8Config:
    content = read_json(file)
    family, _ = describe(content | {"architectures": []}, str(file))
    config = fp8_config(family.text_keys(content))
    if config is None:
        raise ModelError(f"{example} is FP8, but {file} has no {QUANTISATION_KEY} that says how it is scaled.")
    return config


def _expanded(codes: LazyTensor, scales: LazyTensor, block: tuple[int, int] | None, place: str) -> LazyTensor:
    """Multiplies a matrix, or a stack of them, by its scales. The last blocks of an axis may be short."""
    if len(codes.shape) < 2:
        raise ModelError(f"{place} is FP8, but is not a matrix.")
    *stack, rows, columns = codes.shape
    block_rows, block_columns = block or (rows, columns)
    grid = (*stack, math.ceil(rows / block_rows), math.ceil(columns / block_columns))
    # A matrix's only scale is stored with or without axes of size 1.
    if scales.shape != grid and (block or scales.size != math.prod(grid)):
        raise ModelError(f"{place}{_SCALE_SUFFIX} has shape {scales.shape}, but weight_block_size needs {grid}.")

    def read(index: Index) -> np.ndarray:
        *in_stack, in_rows, in_columns = index
        factors = scales[()].astype(np.float32).reshape(grid)[tuple(in_stack)]
        factors = factors.take(np.arange(in_columns.start, in_columns.stop) // block_columns, axis=-1)
        factors = factors.take(np.arange(in_rows.start, in_rows.stop) // block_rows, axis=-2)
        # Looking a code up is faster than converting it.
        values = np.arange(256, dtype=np.uint8).view(FP8).astype(np.float32)
        return np.multiply(factors, values[codes[index].view(np.uint8)], out=factors)

    return LazyTensor(codes.shape, np.dtype(np.float32), read)

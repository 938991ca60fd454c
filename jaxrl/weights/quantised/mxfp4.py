"""Expands gpt-oss's MXFP4 experts: blocks of 32 four-bit floats, each block times a power of two."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from jaxrl.errors import ModelError
from jaxrl.weights.lazy import Index, LazyTensor

# What follows a stack's name in those of its two tensors of bytes.
MXFP4_SUFFIXES = ("_blocks", "_scales")
_BLOCK = 32
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_EXPONENT_BIAS = 127


def without_mxfp4(tensors: Mapping[str, LazyTensor], folder: Path) -> dict[str, LazyTensor]:
    """Returns the tensors with each pair of blocks and scales as one `[experts, in, out]` stack.

    It is in bfloat16, which holds the values exactly.
    """
    result = {name: tensor for name, tensor in tensors.items() if tensor.dtype != np.uint8}
    stacks = dict.fromkeys(name.rpartition("_")[0] for name in tensors if name not in result)
    for name in stacks:
        if name in result:
            raise ModelError(f"{folder}: {name} is stored both in MXFP4 and unquantised.")
        blocks, scales = (_bytes(tensors, name + suffix, folder) for suffix in MXFP4_SUFFIXES)
        if len(scales.shape) != 3 or blocks.shape != (*scales.shape, _BLOCK // 2):
            raise ModelError(
                f"{folder}: {name}_blocks has shape {blocks.shape} and {name}_scales {scales.shape}, but MXFP4 needs "
                f"(experts, rows, blocks, {_BLOCK // 2}) and (experts, rows, blocks)."
            )
        result[name] = _expanded(blocks, scales).transposed()
    return result


def _bytes(tensors: Mapping[str, LazyTensor], name: str, folder: Path) -> LazyTensor:
    if name not in tensors or tensors[name].dtype != np.uint8:
        raise ModelError(f"{folder}: {name} is missing or is not U8, and its MXFP4 matrix cannot be read without it.")
    return tensors[name]


@functools.cache
def _pairs() -> np.ndarray:
    """Returns, by scale and by byte, the byte's two bfloat16 values as one word. The low four bits come first."""
    values = np.concatenate([_MAGNITUDES, np.negative(_MAGNITUDES)])
    high, low = np.divmod(np.arange(256), 16)
    factors = 2.0 ** (np.arange(256) - _EXPONENT_BIAS)
    with np.errstate(over="ignore"):
        pairs = (factors[:, None, None] * np.stack([values[low], values[high]], axis=-1)).astype(jnp.bfloat16)
    return pairs.view(np.uint32)[..., 0]


def _expanded(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """Returns the `[experts, out, in]` stack."""

    def read(index: Index) -> np.ndarray:
        experts, rows, columns = index
        in_blocks = slice(columns.start // _BLOCK, math.ceil(columns.stop / _BLOCK))
        words = _pairs()[scales[experts, rows, in_blocks][..., None], blocks[experts, rows, in_blocks]]
        values = words.view(jnp.bfloat16).reshape(*words.shape[:2], words.shape[2] * _BLOCK)
        start = columns.start % _BLOCK
        return values[..., start : start + columns.stop - columns.start]

    count, height, block_count = scales.shape
    return LazyTensor((count, height, block_count * _BLOCK), np.dtype(jnp.bfloat16), read)

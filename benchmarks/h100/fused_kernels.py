"""What tokamax's attention costs on an H100: the blocks that it computes, at the rates that its makers publish.

Each of its three kernels goes through every block of 128 x 128 scores on or below a pack's diagonal, whatever the mask
says. The times are those in tokamax 0.0.17's own table of tuned kernels (`data/autotuning/nvidia_h100_80gb_hbm3`), for
causal attention on 16,384 tokens with 16 heads of 128. They are on the hopeful side: they were taken without the mask
array that jaxrl adds, and with tuned tiles, where jaxrl's shapes get tokamax's default ones.
"""

import math
from collections.abc import Sequence

import numpy as np

BLOCK = 128
# By sequence length: milliseconds forwards, and backwards.
PUBLISHED = {
    512: (0.123, 0.419),
    1024: (0.177, 0.597),
    2048: (0.280, 0.953),
    4096: (0.484, 1.686),
    8192: (0.887, 3.135),
    16384: (1.728, 6.083),
}
# The backward pass is two kernels, and each computes the scores again.
_FORWARD_PRODUCTS = 2
_QUERY_PRODUCTS = 3
_KEY_PRODUCTS = 4


def product_flops(packs: int, tokens: int, heads: int, head_size: int) -> float:
    """Of one matrix product over all the blocks that are computed."""
    blocks = math.ceil(tokens / BLOCK)
    return 2.0 * packs * heads * head_size * BLOCK**2 * blocks * (blocks + 1) / 2


def published_rate(tokens: int, *, backward: bool) -> float:
    """Returns operations a second, between those of the nearest lengths."""
    products = _QUERY_PRODUCTS + _KEY_PRODUCTS if backward else _FORWARD_PRODUCTS
    rates = [
        products * product_flops(16384 // length, length, 16, 128) / (times[backward] / 1e3)
        for length, times in PUBLISHED.items()
    ]
    return float(np.interp(math.log(tokens), np.log(list(PUBLISHED)), rates))


def attention_work(operation: str, query_shape: Sequence[int], results: int) -> tuple[float, float]:
    """Returns the operations and seconds of one kernel of tokamax's class `operation`, with so many results."""
    if operation not in ("PallasMosaicGpuFlashAttention", "PallasMosaicGpuFlashAttentionVjp"):
        raise ValueError(f"There is no published rate for the kernel {operation!r}.")
    *packs, tokens, heads, head_size = query_shape
    is_backward = operation.endswith("Vjp")
    products = _FORWARD_PRODUCTS if not is_backward else _KEY_PRODUCTS if results > 1 else _QUERY_PRODUCTS
    flops = products * product_flops(math.prod(packs), tokens, heads, head_size)
    return flops, flops / published_rate(tokens, backward=is_backward)

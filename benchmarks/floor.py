"""The least time that a step could take on this device."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from benchmarks.workloads import GROUP_SIZE, Workload


class Rates(NamedTuple):
    device: str
    dtype: str
    flops: float
    bytes_per_second: float


def measure_rates(dtype: str) -> Rates:
    """Times one large matrix product, and one read of a large array."""
    import jax
    import jax.numpy as jnp

    def best_seconds(function: Callable[[Any], Any], array: Any) -> float:
        compiled = jax.jit(function)
        times = []
        for _ in range(8):
            start = time.perf_counter()
            compiled(array).block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    side, values = (2048, 2**27) if jax.default_backend() == "cpu" else (16384, 2**31)
    square = jax.random.normal(jax.random.key(0), (side, side), dtype)
    wide = jnp.ones((values // 4096, 4096), jnp.float32)
    # A CPU multiplies bfloat16 fast only into float32, and reads it fast only as float32.
    flops = 2 * side**3 / best_seconds(lambda it: jnp.matmul(it, it, preferred_element_type=jnp.float32), square)
    bytes_per_second = wide.nbytes / best_seconds(lambda rows: rows.sum(1), wide)
    return Rates(jax.devices()[0].device_kind, dtype, flops, bytes_per_second)


def floor_seconds(workload: Workload, lengths_by_step: Sequence[Sequence[int]], rates: Rates) -> float:
    """Sampling at the speed of memory, plus the reference pass and the update at the speed of arithmetic.

    Prompts are shared, and only tokens that exist are read. Returns the median over the steps.
    """
    shape = workload.shape
    prompt = workload.prompt_tokens
    hidden = shape["hidden_size"]
    layers = shape["num_hidden_layers"]
    heads = shape["num_attention_heads"]
    head_size = shape.get("head_dim", hidden // heads)
    query = heads * head_size
    key = shape["num_key_value_heads"] * head_size
    body = layers * hidden * (2 * query + 2 * key + 3 * shape["intermediate_size"])
    head = shape["vocab_size"] * hidden
    itemsize = 4 if rates.dtype == "float32" else 2

    def one_step(lengths: Sequence[int]) -> float:
        groups = [lengths[start : start + GROUP_SIZE] for start in range(0, len(lengths), GROUP_SIZE)]
        own_pairs = sum(length**2 / 2 for length in lengths)
        cache_reads = own_pairs + prompt * sum(map(max, groups))
        traffic = itemsize * (max(lengths) * (body + head) + cache_reads * 2 * key * layers)
        pairs = own_pairs + prompt * sum(lengths) + len(groups) * prompt**2 / 2
        # Two operations for each multiplication, in two forward passes and a backward pass of twice the cost.
        products = (len(groups) * prompt + sum(lengths)) * body + sum(lengths) * head + 2 * pairs * query * layers
        return traffic / rates.bytes_per_second + 8 * products / rates.flops

    return statistics.median(map(one_step, lengths_by_step))

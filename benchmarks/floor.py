"""The least time that a step could take on this device."""

import functools
import math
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
    from jaxrl.models.decoder import parameter_shapes
    from jaxrl.models.families import describe
    from jaxrl.models.trainable import by_path, is_projection

    _, spec = describe(workload.shape, "the workload")
    prompt = workload.prompt_tokens
    body = sum(leaf.size for path, leaf in by_path(parameter_shapes(spec)).items() if is_projection(path))
    head = spec.vocab_size * spec.hidden_size
    itemsize = 4 if rates.dtype == "float32" else 2

    def one_step(lengths: Sequence[int]) -> float:
        groups = [lengths[start : start + GROUP_SIZE] for start in range(0, len(lengths), GROUP_SIZE)]
        tokens = len(groups) * prompt + sum(lengths)
        traffic: float = itemsize * max(lengths) * (body + head)
        products: float = tokens * body + sum(lengths) * head
        for layer in spec.layers:
            if net := layer.gated_delta:
                # A token reads and writes a float32 state, and multiplies by it three times.
                state = net.value_heads * net.key_size * net.value_size
                traffic += 2 * 4 * state * sum(lengths)
                products += 3 * state * tokens
                continue
            seen = functools.partial(_pairs, window=layer.window or math.inf)
            own_pairs = sum(map(seen, lengths))
            prompt_reads = sum(seen(prompt + max(group)) - seen(prompt) - seen(max(group)) for group in groups)
            pairs = sum(seen(prompt + length) - seen(prompt) for length in lengths) + len(groups) * seen(prompt)
            traffic += itemsize * (own_pairs + prompt_reads) * 2 * layer.kv_heads * layer.head_size
            products += 2 * pairs * layer.heads * layer.head_size
        # Two operations for each multiplication, in two forward passes and a backward pass of twice the cost.
        return traffic / rates.bytes_per_second + 8 * products / rates.flops

    return statistics.median(map(one_step, lengths_by_step))


def _pairs(length: int, window: float) -> float:
    """Returns how many keys the tokens of a row see in all."""
    return (length**2 - max(length - window, 0) ** 2) / 2

"""Chooses the kernels for this device. A library's kernel is used only once it has matched the plain one."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.expert_weights import ExpertAdapter, ExpertLinear, ExpertWeights, Gating, swiglu
from jaxrl.kernels.experts import plain_experts
from jaxrl.kernels.fused_attention import fused_attention
from jaxrl.kernels.grouped_experts import grouped_experts, round_size
from jaxrl.kernels.plain_attention import dense_attention
from jaxrl.sharding import multihost

logger = logging.getLogger(__name__)
# By platform, the best first.
ATTENTION_KERNELS = {"gpu": ("tokamax", "cudnn"), "tpu": ("splash",)}
EXPERT_KERNELS = {"gpu": ("tokamax",), "tpu": ("megablox",)}
# Relative to the norm of the plain kernel's result. Rounding to bfloat16 gives under a third of this.
_TOLERANCE = 0.02


class AttentionShape(NamedTuple):
    queries_per_key: int
    head_size: int
    is_causal: bool
    has_sinks: bool = False


class ExpertShape(NamedTuple):
    hidden_size: int
    width: int
    has_biases: bool = False
    rank: int = 0
    """That of their adapters, if they have any."""
    gating: Gating = swiglu


def select_kernel(
    key: str,
    wanted: str,
    offered: Sequence[str],
    dtype: str,
    find_fault: Callable[[str, Any], str | None],
    shapes: Iterable[Any],
) -> Any:
    """Returns the first kernel that works for all `shapes` on every host, or "plain". `key` names the setting."""
    shapes = sorted(set(shapes))
    if wanted == "plain" or not shapes or (wanted == "auto" and dtype != "bfloat16"):
        return "plain"

    def local_fault(kernel: str) -> str | None:
        if kernel not in offered:
            return f"it does not run on a {jax.default_backend().upper()}"
        if dtype != "bfloat16":
            return "it needs model.dtype bfloat16"
        for shape in shapes:
            if fault := find_fault(kernel, shape):
                return fault
        return None

    chosen = "plain"
    faults = {}
    candidates = offered if wanted == "auto" else (wanted,)
    for kernel in candidates:
        host_faults = multihost.gather(functools.partial(local_fault, kernel))
        fault = next(filter(None, host_faults), None)
        if fault is None:
            chosen = kernel
            break
        faults[kernel] = fault
    for kernel, fault in faults.items():
        logger.warning("%s: using %s in place of %s, since %s.", key, chosen, kernel, fault)
    return chosen


@functools.cache
def attention_fault(kernel: str, shape: AttentionShape) -> str | None:
    """Returns why a kernel cannot be trusted with heads of this shape, or None."""
    # Two rows after one prompt, at a length that needs padding and several blocks.
    row = np.repeat([0, 1, 2], [70, 190, 120])
    same_row = row == row[:, None]
    visible = jnp.stack([same_row | (row == 0), same_row])
    visible = jnp.tril(visible) if shape.is_causal else visible
    heads = 2 * shape.queries_per_key, 2, 2
    inputs = _noise(*((*visible.shape[:2], count, shape.head_size) for count in heads))
    if shape.has_sinks:
        inputs += _noise(heads[:1])

    def fused(query: Any, key: Any, value: Any, sinks: Any = None) -> Any:
        return fused_attention(kernel, query, key, value, visible, sinks, is_causal=shape.is_causal)

    def plain(query: Any, key: Any, value: Any, sinks: Any = None) -> Any:
        return dense_attention(query, key, value, visible, sinks)

    return _compare(fused, plain, inputs)


@functools.cache
def expert_fault(kernel: str, shape: ExpertShape) -> str | None:
    """Returns why a kernel cannot be trusted with experts of this shape, or None."""
    # Expert 2 is idle, and 4 is on another device.
    chosen = jnp.asarray(np.random.default_rng(0).choice([0, 0, 1, 3, 4], size=(150, 2)), jnp.int32)
    inward = shape.hidden_size, shape.width
    sizes = inward, inward, inward[::-1]
    arrays = [_noisy_projection(shape, *size, seed) for seed, size in enumerate(sizes, 1)]
    leaves, structure = jax.tree.flatten(arrays)

    def experts_of(leaves: Sequence[Any]) -> ExpertWeights:
        gate, up, down = (
            ExpertLinear(weight, bias, factors and ExpertAdapter._make([*factors, jnp.full((4, 1), 0.5)]))
            for weight, bias, factors in jax.tree.unflatten(structure, leaves)
        )
        return ExpertWeights(gate, up, down, shape.gating)

    def grouped(rows: Any, gates: Any, *leaves: Any) -> Any:
        return grouped_experts(kernel, rows, gates, chosen, experts_of(leaves), round_size(chosen.size, 4, 5))

    def plain(rows: Any, gates: Any, *leaves: Any) -> Any:
        return plain_experts(rows, gates, chosen, experts_of(leaves))

    return _compare(grouped, plain, [*_noise((150, shape.hidden_size), chosen.shape), *leaves])


def _noisy_projection(shape: ExpertShape, inputs: int, outputs: int, seed: int) -> tuple:
    """Returns four experts' weight, bias and adapter's factors, with which outputs are about as large as inputs."""
    rank = shape.rank
    weight, bias, a, b = _noise((4, outputs, inputs), (4, outputs), (4, rank, inputs), (4, outputs, rank), seed=seed)
    factors = (a * inputs**-0.5, b * rank**-0.5) if rank else None
    return weight * inputs**-0.5, bias / 2 if shape.has_biases else None, factors


def _noise(*shapes: tuple[int, ...], seed: int = 0) -> list[jax.Array]:
    rng = np.random.default_rng(seed)
    return [jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16) for shape in shapes]


def _compare(kernel: Callable[..., Any], reference: Callable[..., Any], inputs: Sequence[jax.Array]) -> str | None:
    """Compares a kernel in bfloat16 with the plain one in float32, in value and in every gradient."""

    def value_and_gradients(function: Callable[..., Any], inputs: Sequence[jax.Array]) -> list[jax.Array]:
        value, pull_back = jax.vjp(function, *inputs)
        return [value, *pull_back(inputs[0][::-1].astype(value.dtype))]

    def results(function: Callable[..., Any], inputs: Sequence[jax.Array]) -> list[np.ndarray]:
        arrays = jax.jit(value_and_gradients, static_argnums=0)(function, inputs)
        return [np.asarray(array, np.float32) for array in arrays]

    try:
        actual = results(kernel, inputs)
    except Exception as error:  # noqa: BLE001 - a library may raise anything on hardware that it does not support.
        first_line = next(iter(str(error).splitlines()), "")
        return f"it failed on a small input ({type(error).__name__}: {first_line[:200]})"
    expected = results(reference, [array.astype(jnp.float32) for array in inputs])
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        gap = np.linalg.norm(got - want) / np.linalg.norm(want)
        if not gap <= _TOLERANCE:
            return f"its {'gradient' if index else 'result'} differs from the plain one's by {gap:.1%}"
    return None

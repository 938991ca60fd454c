"""Runs a gated delta net over packs, for prefill and training.

A pack is a tree: the prompts' common start, the rest of each prompt, and its completions. It is cut into chunks without
regard to where segments begin, so nothing is padded. A token's ancestors before its chunk then end in one of three
places: at the end of the common start, at the end of its prompt, or just before the chunk. The scan over the chunks
carries the matrix of each of these three *roots*.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxrl.kernels.masks import KeyRanges
from jaxrl.kernels.matmul import contract
from jaxrl.kernels.recurrent.delta_rule import Chunks, DeltaInputs, RecurrentState, written
from jaxrl.sharding.rules import BATCH, CACHE, HEADS, fit, per_device

ROOTS = 3
_SHARED, _PROMPT, _PREVIOUS = range(ROOTS)


def chunk_size(*, is_cpu: bool) -> int:
    # An accelerator spends more on each turn of the scan than on the products within a chunk.
    return 64 if is_cpu else 128


class PackedRecurrence(NamedTuple):
    ancestors: KeyRanges
    """The tokens before each one in its own row, and itself."""
    predecessor: Int[Array, "packs tokens"]
    depth: Int[Array, "packs tokens"]
    shared_end: Int[Array, "packs"]
    """The last token of the common start; -1 if there is none."""
    prompt_end: Int[Array, "packs tokens"]
    """For a completion's tokens, the last token of their prompt; otherwise -1."""
    kept_after: Int[Array, "packs prompts"] | None
    """The tokens after which to return the state, if any."""

    def convolve(self, inputs: Array, taps: Float[Array, "width channels"], cache: None) -> Array:
        tokens = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape[:2])

        @jax.checkpoint
        def weighted_sum(inputs: Array, taps: Array) -> Array:
            *earlier, _ = self._last_inputs(inputs, tokens, len(taps))
            return sum(map(jnp.multiply, earlier, taps), inputs * taps[-1]).astype(inputs.dtype)

        return weighted_sum(inputs, taps)

    def delta_rule(
        self, inputs: DeltaInputs, conv_inputs: Array, history: int, cache: None
    ) -> tuple[Array, RecurrentState | None]:
        # The matrices of all chunks outweigh the rest of a layer's activations, so the backward pass recomputes them.
        run = jax.checkpoint(_over_chunks)
        mesh = jax.sharding.get_abstract_mesh()
        if not mesh.empty:
            packs, _, heads = inputs.beta.shape
            by_head = fit(HEADS, inputs.beta.shape, mesh)
            run = per_device(run, (fit(BATCH, (packs,), mesh), by_head), (by_head, fit(CACHE, (packs, heads), mesh)))
        outputs, matrices = run(self, inputs)
        if self.kept_after is None:
            return outputs, None
        last_inputs = jnp.stack(self._last_inputs(conv_inputs, self.kept_after, history), axis=2)
        return outputs, RecurrentState(matrices, last_inputs[:, None])

    def _last_inputs(self, inputs: Array, tokens: Int[Array, "packs n"], count: int) -> list[Array]:
        """Returns the last `count` inputs of the rows that end with `tokens`, the oldest first, and 0 before a row."""
        take = jax.vmap(functools.partial(jnp.take, axis=0, mode="clip"))
        depth = take(self.depth, tokens)[..., None]
        last: list[Array] = []
        for distance in range(count):
            last.insert(0, jnp.where(depth >= distance, take(inputs, tokens), 0))
            tokens = take(self.predecessor, tokens)
        return last


def _over_chunks(layout: PackedRecurrence, inputs: DeltaInputs) -> tuple[Array, Array | None]:
    """Returns the outputs, and the matrices after `layout.kept_after`."""
    is_cpu = jax.default_backend() == "cpu"
    if is_cpu:
        inputs = jax.tree.map(jnp.float32, inputs)
    return jax.vmap(functools.partial(_over_pack, min(chunk_size(is_cpu=is_cpu), layout.depth.shape[1])))(
        layout, inputs
    )


def _over_pack(size: int, layout: PackedRecurrence, inputs: DeltaInputs) -> tuple[Array, Array | None]:
    tokens, heads, key_dim = inputs.key.shape
    dtype = inputs.key.dtype

    def in_chunks(array: Array) -> Array:
        padded = jnp.pad(array, ((0, -tokens % size), *[(0, 0)] * (array.ndim - 1)))
        return padded.reshape(-1, size, *array.shape[1:])

    index = in_chunks(jnp.arange(tokens))
    first = index[:, :1]
    ancestors = KeyRanges(*map(in_chunks, layout.ancestors))
    is_ancestor = ancestors.contain((first + jnp.arange(size))[:, None])
    chunks = Chunks.of(DeltaInputs(*(in_chunks(part).swapaxes(1, 2) for part in inputs)), is_ancestor[:, None])

    prompt_end = in_chunks(layout.prompt_end)
    root = jnp.where((prompt_end >= 0) & (prompt_end < first), _PROMPT, _SHARED)
    root = jnp.where(ancestors.contain(first[..., None] - 1)[..., 0], _PREVIOUS, root)
    has_root = root[..., None] == jnp.arange(ROOTS)
    # Where each root of the next chunk ends, counted from the start of this one.
    ends = jnp.broadcast_arrays(layout.shared_end - first, jnp.roll(prompt_end[:, :1], -1, axis=0) - first, size - 1)
    carry_weights, end_decay = jax.vmap(_towards)(chunks, has_root, jnp.concatenate(ends, axis=1))

    def recall(probes: Array, has_root: Array, roots: Array) -> Array:
        """Multiplies each probe by the matrix of its own root, in one product with all three."""
        spread = jnp.where(has_root[:, None, :, :, None], probes[..., None, :], 0)
        return contract("abtk,abkv->abtv", jax.lax.collapse(spread, 3), jax.lax.collapse(roots.astype(dtype), 2, 4))

    def advance(roots: Array, chunk_inputs: tuple) -> tuple[Array, Any]:
        chunk, has_root, carry_weights, end_decay = jax.tree.map(lambda field: field[None], chunk_inputs)
        corrections = chunk.corrections(recall(chunk.key, has_root, roots))
        outputs = chunk.outputs(recall(chunk.query, has_root, roots), corrections).astype(dtype)
        new_roots = _carried(roots, carry_weights) + written(chunk.key, corrections, end_decay)
        return new_roots, (outputs[0], corrections[0], roots[0])

    zeros = jnp.zeros((1, heads, ROOTS, key_dim, inputs.value.shape[-1]))
    _, (outputs, corrections, roots) = jax.lax.scan(advance, zeros, (chunks, has_root, carry_weights, end_decay))
    outputs = jax.lax.collapse(outputs.swapaxes(1, 2), 0, 2)[:tokens]
    if layout.kept_after is None:
        return outputs, None

    number, end = jnp.divmod(layout.kept_after, size)
    last = Chunks(*(field[number] for field in chunks))
    carry_weights, end_decay = jax.vmap(_towards)(last, has_root[number], end[:, None])
    matrices = _carried(roots[number], carry_weights) + written(last.key, corrections[number], end_decay)
    return outputs, matrices[:, :, 0].swapaxes(0, 1)


def _towards(chunk: Chunks, has_root: Array, ends: Int[Array, "ends"]) -> tuple[Array, Array]:
    """Returns the weights of the roots, and of the tokens, in the matrices after some of one chunk's tokens.

    If end n lies outside the chunk, its matrix is that of root n.
    """
    is_end = ends[:, None] == jnp.arange(len(has_root))
    root_weights = jnp.where(is_end[..., None] & has_root, chunk.survival[:, None, :, None], 0).sum(2)
    is_unchanged = ~is_end.any(1, keepdims=True) & jnp.eye(len(ends), ROOTS, dtype=bool)
    return root_weights + is_unchanged, jnp.where(is_end[..., None], chunk.decay[:, None], 0).sum(2)


def _carried(roots: Float[Array, "a b roots k v"], weights: Float[Array, "a b ends roots"]) -> Array:
    terms = (weights[..., root, None, None] * roots[:, :, None, root] for root in range(ROOTS))
    return functools.reduce(jnp.add, terms)

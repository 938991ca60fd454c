"""Runs a gated delta net over packs, for prefill and training.

A pack is a tree: the prompts' common start, the rest of each prompt, and its completions. It is cut into chunks without
regard to where segments begin, so nothing is padded. A token's ancestors before its chunk then end in one of three
places: at the end of the common start, at the end of its prompt, or just before the chunk. The scan over the chunks
carries the matrix of each of these three *roots*.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl.kernels.channels import scale_channels
from jaxrl.kernels.masks import KeyRanges
from jaxrl.kernels.matmul import contract
from jaxrl.kernels.recurrent.delta_rule import (
    WORTH_KEEPING,
    Chunks,
    DeltaInputs,
    RecurrentState,
    advanced,
    decay_between,
)
from jaxrl.kernels.recurrent.scan import ScanInputs, scan_chunks, spread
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
            return functools.reduce(jnp.add, map(scale_channels, [*earlier, inputs], taps)).astype(inputs.dtype)

        return weighted_sum(inputs, taps)

    def delta_rule(
        self, inputs: DeltaInputs, conv_inputs: Array, history: int, cache: None
    ) -> tuple[Array, RecurrentState | None]:
        run = jax.checkpoint(_over_chunks, policy=jax.checkpoint_policies.save_only_these_names(WORTH_KEEPING))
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


class _ChunkLayout(NamedTuple):
    """The tree within each chunk. `heads` runs over the heads of one pack, and then of the next."""

    is_ancestor: Bool[Array, "chunks heads tokens tokens"]
    has_root: Bool[Array, "chunks heads tokens roots"]
    root_ends: Int[Array, "chunks heads roots"]
    """Where each root of the next chunk ends, counted from the start of this one."""

    @classmethod
    def of(cls, layout: PackedRecurrence, size: int, heads: int) -> "_ChunkLayout":
        ancestors = KeyRanges(*(_in_chunks(field, size) for field in layout.ancestors))
        prompt_end = _in_chunks(layout.prompt_end, size)
        first = size * jnp.arange(len(prompt_end))[:, None, None]
        is_ancestor = ancestors.contain((first + jnp.arange(size))[:, :, None])
        root = jnp.where((prompt_end >= 0) & (prompt_end < first), _PROMPT, _SHARED)
        root = jnp.where(ancestors.contain(first[..., None] - 1)[..., 0], _PREVIOUS, root)
        next_prompt_end = jnp.roll(prompt_end[..., :1], -1, axis=0)
        ends = jnp.broadcast_arrays(layout.shared_end[:, None] - first, next_prompt_end - first, size - 1)
        fields = is_ancestor, root[..., None] == jnp.arange(ROOTS), jnp.concatenate(ends, axis=-1)
        return cls(*(jnp.repeat(field, heads, axis=1) for field in fields))

    def weights(self, log_survival: Array, ends: Int[Array, "chunks heads ends"]) -> tuple[Array, Array]:
        """Returns the weights of the roots, and of the tokens, in the matrices after these tokens of each chunk.

        If end n lies outside its chunk, its matrix is root n.
        """
        size = log_survival.shape[-1]
        is_inside = ((ends >= 0) & (ends < size))[..., None]
        at_ends = jnp.where(ends[..., None] == jnp.arange(size), log_survival[:, :, None], 0).sum(-1)
        has_root, is_ancestor = (
            jnp.take_along_axis(mask, ends[..., None], axis=2, mode="clip")
            for mask in (self.has_root, self.is_ancestor)
        )
        of_roots = jnp.where(is_inside, has_root * jnp.exp(at_ends)[..., None], jnp.eye(ends.shape[-1], ROOTS))
        return of_roots, decay_between(at_ends, log_survival, is_ancestor & is_inside)


def _over_chunks(layout: PackedRecurrence, inputs: DeltaInputs) -> tuple[Array, Array | None]:
    """Returns the outputs, and the matrices after `layout.kept_after`."""
    packs, tokens, heads = inputs.beta.shape
    is_cpu = jax.default_backend() == "cpu"
    size = min(chunk_size(is_cpu=is_cpu), tokens)
    if is_cpu:
        inputs = jax.tree.map(jnp.float32, inputs)
    tree = _ChunkLayout.of(layout, size, heads)
    by_head = (jax.lax.collapse(_in_chunks(part, size).swapaxes(2, 3), 1, 3) for part in inputs)
    chunks = Chunks.of(DeltaInputs(*by_head), tree.is_ancestor)

    reading = tree.has_root * jnp.exp(chunks.log_survival)[..., None]
    carry, writing = tree.weights(chunks.log_survival, tree.root_ends)
    roots, corrections = scan_chunks(ScanInputs(chunks.key, chunks.value, chunks.solver, reading, writing.mT, carry))
    dtype = corrections.dtype
    recalled = contract("abtr,abrv->abtv", spread(chunks.query, reading), roots, dtype)
    outputs = recalled + contract("abij,abjv->abiv", chunks.scores, corrections, dtype)
    outputs = outputs.reshape(-1, packs, heads, *outputs.shape[2:]).transpose(1, 0, 3, 2, 4)
    outputs = jax.lax.collapse(outputs, 1, 3)[:, :tokens]
    if layout.kept_after is None:
        return outputs, None
    ends = jnp.repeat(layout.kept_after, heads, axis=0).T
    matrices = _matrices_after(ends, tree, chunks, roots, corrections).swapaxes(0, 1)
    return outputs, matrices.reshape(packs, heads, *matrices.shape[1:])


def _matrices_after(
    ends: Int[Array, "ends heads"], tree: _ChunkLayout, chunks: Chunks, roots: Array, corrections: Array
) -> Float[Array, "ends heads key_dim value_dim"]:
    number, place = jnp.divmod(ends, corrections.shape[2])
    heads = jnp.arange(ends.shape[1])
    tree, chunks, corrections = jax.tree.map(lambda field: field[number, heads], (tree, chunks, corrections))
    of_roots, of_tokens = tree.weights(chunks.log_survival, place[..., None])
    root = tree.has_root[jnp.arange(len(ends))[:, None], heads, place].argmax(-1)
    starts = roots.reshape(*roots.shape[:2], ROOTS, -1, roots.shape[-1])[number, heads, root]
    return advanced(starts, of_roots.sum((2, 3)), of_tokens.mT * chunks.key, corrections)


def _in_chunks(array: Float[Array, "packs tokens ..."], size: int) -> Float[Array, "chunks packs size ..."]:
    packs, tokens, *rest = array.shape
    padded = jnp.pad(array, ((0, 0), (0, -tokens % size), *[(0, 0)] * len(rest)))
    return padded.reshape(packs, -1, size, *rest).swapaxes(0, 1)

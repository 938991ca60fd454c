"""Traces and compiles all the programs that the engine runs, from shapes alone."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Traced
from jaxtyping import Array, Int

from jaxrl.data.packing import blank_packs
from jaxrl.kernels.paged_attention import KVBlocks
from jaxrl.rollout import decode_loop
from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep, PrefillBatch
from jaxrl.rollout.scheduler import reorder_pages
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import state_shapes
from jaxrl.sharding.compilation import Program, trace_zeros
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, shardings_of


class EnginePrograms(NamedTuple):
    """The engine's programs, traced or compiled."""

    empty: Any
    """Makes the state with nothing to do, and the smallest pool."""
    prefill: Any
    decode: dict[DecodeBucket, Any]
    read: dict[int, Any]
    """By the pages in the pool."""
    reorder: dict[tuple[int, int], Any]
    """By the pages in the old pool and in the new."""
    move: dict[tuple[tuple[int, ...], int], Any]
    """By the shape of a layer's old keys, and the pages in the new pool."""


@functools.lru_cache(maxsize=16)
def engine_programs(step: DecodeStep, sizes: EngineSizes, mesh: Mesh) -> EnginePrograms:
    """Starts to compile the programs in the background, and returns them at once."""
    return trace_programs(step, sizes, mesh, Program)


def trace_programs(
    step: DecodeStep,
    sizes: EngineSizes,
    mesh: AnyMesh,
    finish: Callable[[str, Traced], Any] = lambda title, traced: traced,
) -> EnginePrograms:
    """Traces each program and gives it to `finish`, in the order of their likely use. Nothing is allocated."""

    def array(shape: tuple[int, ...], dtype: Any, spec: jax.P) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    def program(title: str, function: Callable, result: Any, *arguments: Any, donated: tuple[int, ...] = ()) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            traced = jax.jit(function, out_shardings=shardings_of(result), donate_argnums=donated).trace(*arguments)
        return finish(title, traced)

    model = step.inference_model.model
    states = {bucket.pages: state_shapes(step.inference_model, sizes, mesh, bucket.pages) for bucket in sizes.buckets}
    inputs = DecodeInputs(
        params=step.inference_model.shapes(mesh),
        key=array((), jax.eval_shape(jax.random.key, 0).dtype, jax.P()),
        is_stop=array((model.spec.vocab_size,), bool, jax.P()),
    )
    per_prompt = array((sizes.shards, sizes.prefill_prompts), jnp.int32, BATCH)
    packs = jax.tree.map(lambda leaf: array(leaf.shape, leaf.dtype, BATCH), blank_packs(sizes.prefill_shape, model))
    places = array((*per_prompt.shape, sizes.prompt_width), jnp.int32, BATCH)
    prompts = PrefillBatch(packs, places, length=per_prompt, entry=per_prompt, prompt_index=per_prompt)
    unpaged = states[sizes.pages].without_pages()
    prefill = program("prefill", step.prefill, unpaged, inputs, unpaged, prompts, donated=(1,))
    empty = finish("the empty cache", trace_zeros(states[min(states)]))

    decode = {}
    for bucket in sorted(sizes.buckets, key=lambda bucket: (-bucket.slots, bucket.pages)):
        title = f"decoding for {bucket.slots:,} rows and {bucket.pages * sizes.page_size:,} cached tokens"
        run = functools.partial(decode_loop.decode, step, sizes, bucket.slots)
        state = states[bucket.pages]
        decode[bucket] = program(title, run, state, inputs, state, array((), jnp.int32, jax.P()), donated=(1,))
    read = {}
    for pages in sizes.read_pools:
        run = functools.partial(decode_loop.read, step, sizes)
        read[pages] = program("the reading of known tokens", run, states[pages], inputs, states[pages], donated=(1,))

    reorder = {}
    move = {}
    for old_pages, new_pages in itertools.permutations(states, 2):
        old = states[old_pages]
        new = states[new_pages]
        title = "a move to another size of cache"
        sources = new.page_table.index
        reorder_shards = jax.vmap(functools.partial(reorder_pages, sizes.page_size, new_pages))
        reorder[old_pages, new_pages] = program(
            title, reorder_shards, (new.page_table, sources), old.episodes, old.page_table
        )
        # Layers whose pools have the same shape share a program.
        distinct_pools = dict(zip(old.pools, new.pools, strict=True))
        for old_pool, new_pool in distinct_pools.items():
            move[old_pool.key.shape, new_pages] = program(title, _move_pages, new_pool, old_pool, sources)
    return EnginePrograms(empty, prefill, decode, read, reorder, move)


def _move_pages(pool: KVBlocks, sources: Int[Array, "shards pages"]) -> KVBlocks:
    take = jax.vmap(lambda blocks, pages: blocks.take(pages, axis=1, mode="clip"))
    return KVBlocks(take(pool.key, sources), take(pool.value, sources))

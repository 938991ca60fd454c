"""Traces and compiles all the programs that the engine runs, from shapes alone."""

import functools
import itertools
from collections.abc import Callable, Iterable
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
from jaxrl.rollout.state import EngineState, state_shapes
from jaxrl.sharding.compilation import Program, trace_zeros
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, shardings_of

_MOVE = "a move to another size of cache"


class _OnDemand(dict):
    """Holds a program for each of the `planned` keys, and makes that of any other when it is first looked up."""

    def __init__(self, make: Callable[[Any], Any], planned: Iterable[Any]):
        super().__init__({key: make(key) for key in dict.fromkeys(planned)})
        self._make = make

    def __missing__(self, key: Any) -> Any:
        return self.setdefault(key, self._make(key))


class EnginePrograms(NamedTuple):
    """The engine's programs, traced or compiled. Those of the planned buckets are there from the start."""

    empty: Any
    """Makes the state with nothing to do, and the smallest pool."""
    prefill: Any
    decode: dict[DecodeBucket, Any]
    read: dict[tuple[int, int | None], Any]
    """By a bucket's `pages` and `row_pages`."""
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

    @functools.cache
    def state_with(pages: int) -> EngineState:
        return state_shapes(step.inference_model, sizes, mesh, pages)

    def trace_decode(bucket: DecodeBucket) -> Any:
        title = f"decoding for {bucket.slots:,} rows and {bucket.pages * sizes.page_size:,} cached tokens"
        run = functools.partial(decode_loop.decode, step, sizes, bucket)
        state = state_with(bucket.pages)
        return program(title, run, state, inputs, state, array((), jnp.int32, jax.P()), donated=(1,))

    def trace_read(key: tuple[int, int | None]) -> Any:
        pages, row_pages = key
        run = functools.partial(decode_loop.read, step, sizes, row_pages)
        return program("the reading of known tokens", run, state_with(pages), inputs, state_with(pages), donated=(1,))

    def trace_reorder(key: tuple[int, int]) -> Any:
        old, new = map(state_with, key)
        run = jax.vmap(functools.partial(reorder_pages, sizes.page_size, key[1]))
        return program(_MOVE, run, (new.page_table, new.page_table.index), old.episodes, old.page_table)

    def trace_move(key: tuple[tuple[int, ...], int]) -> Any:
        old_shape, new_pages = key
        old = state_with(old_shape[2])
        new = state_with(new_pages)
        layer = [pool.key.shape for pool in old.pools].index(old_shape)
        return program(_MOVE, _move_pages, new.pools[layer], old.pools[layer], new.page_table.index)

    model = step.inference_model.model
    inputs = DecodeInputs(step.inference_model.shapes(mesh), is_stop=array((model.spec.vocab_size,), bool, jax.P()))
    per_prompt = array((sizes.shards, sizes.prefill_prompts), jnp.int32, BATCH)
    prompts = PrefillBatch(
        packs=jax.tree.map(lambda leaf: array(leaf.shape, leaf.dtype, BATCH), blank_packs(sizes.prefill_shape, model)),
        places=array((*per_prompt.shape, sizes.prompt_width), jnp.int32, BATCH),
        length=per_prompt,
        entry=per_prompt,
        arrival=per_prompt,
        key=array((*per_prompt.shape, 2), jnp.uint32, BATCH),
        key_index=per_prompt,
    )
    pool_sizes = list(dict.fromkeys(bucket.pages for bucket in sizes.buckets))
    unpaged = state_with(sizes.pages).without_pages()
    prefill = program("prefill", step.prefill, unpaged, inputs, unpaged, prompts, donated=(1,))
    empty = finish("the empty cache", trace_zeros(state_with(min(pool_sizes))))
    reads = list(itertools.product(sizes.read_pools, sizes.read_stages(sizes.buckets[0])))
    if sizes.per_request:
        reads = [(bucket.pages, row_pages) for bucket in sizes.buckets for row_pages in sizes.read_stages(bucket)]
    changes = list(itertools.permutations(pool_sizes, 2))
    return EnginePrograms(
        empty,
        prefill,
        decode=_OnDemand(trace_decode, sorted(sizes.buckets, key=lambda bucket: (-bucket.slots, bucket.pages))),
        read=_OnDemand(trace_read, reads),
        reorder=_OnDemand(trace_reorder, changes),
        # Layers whose pools have the same shape share a program.
        move=_OnDemand(trace_move, [(pool.key.shape, new) for old, new in changes for pool in state_with(old).pools]),
    )


def _move_pages(pool: KVBlocks, sources: Int[Array, "shards pages"]) -> KVBlocks:
    take = jax.vmap(lambda blocks, pages: blocks.take(pages, axis=1, mode="clip"))
    return KVBlocks(take(pool.key, sources), take(pool.value, sources))

"""Traces and compiles all the programs that the engine runs, from shapes alone."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.stages import Traced

from jaxrl.data.packing import blank_packs
from jaxrl.rollout import decode_loop
from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.cache.layout import ByPool
from jaxrl.rollout.cache.resizing import move_pages, needed_moves, reorder_pages
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep, PrefillBatch
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState, state_shapes
from jaxrl.sharding.compilation import Program, trace_zeros
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.rules import BATCH, CACHE, fit, shardings_of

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
    """Makes the state with nothing to do, and the smallest pools."""
    prefill: Any
    decode: dict[DecodeBucket, Any]
    read: dict[tuple[ByPool, int | None], Any]
    """By the sizes of the pools, and a bucket's `row_pages`."""
    reorder: dict[tuple[ByPool, ByPool], Any]
    """By the sizes of the old pools and of the new."""
    move: dict[tuple[Any, int], Any]
    """By the shapes of a layer's old pages, and the pages in the new pool."""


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
    def state_with(pages: ByPool) -> EngineState:
        return state_shapes(step.inference_model, sizes, mesh, pages)

    def trace_decode(bucket: DecodeBucket) -> Any:
        title = f"decoding for {bucket.slots:,} rows and {bucket.pages * sizes.page_size:,} cached tokens"
        run = functools.partial(decode_loop.decode, step, sizes, bucket)
        state = state_with(sizes.pools(bucket))
        return program(title, run, state, inputs, state, array((), jnp.int32, jax.P()), donated=(1,))

    def trace_read(key: tuple[ByPool, int | None]) -> Any:
        pages, row_pages = key
        run = functools.partial(decode_loop.read, step, sizes, row_pages)
        return program("the reading of known tokens", run, state_with(pages), inputs, state_with(pages), donated=(1,))

    def trace_reorder(key: tuple[ByPool, ByPool]) -> Any:
        old, new = map(state_with, key)
        run = jax.vmap(functools.partial(reorder_pages, sizes.page_size, key[1]))
        sources = {name: table.index for name, table in new.page_tables.items()}
        return program(_MOVE, run, (new.page_tables, sources), old.episodes, old.page_tables)

    def trace_move(key: tuple[Any, int]) -> Any:
        old_shapes, new_pages = key

        def with_pages(pages: int) -> Any:
            shapes = ((*leaf.shape[:2], pages, *leaf.shape[3:]) for leaf in old_shapes)
            return old_shapes._make(
                array(shape, leaf.dtype, fit(CACHE, shape, mesh))
                for shape, leaf in zip(shapes, old_shapes, strict=True)
            )

        sources = array((sizes.shards, new_pages), jnp.int32, BATCH)
        return program(_MOVE, move_pages, with_pages(new_pages), with_pages(old_shapes[0].shape[2]), sources)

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
    pool_sizes = list(dict.fromkeys(map(sizes.pools, sizes.buckets)))
    unpaged = state_with(pool_sizes[0]).without_pages()
    prefill = program("prefill", step.prefill, unpaged, inputs, unpaged, prompts, donated=(1,))
    empty = finish("the empty cache", trace_zeros(state_with(min(pool_sizes))))
    reads = [
        (pools, row_pages)
        for bucket in sizes.buckets
        if (pools := sizes.pools_for_reading(bucket))
        for row_pages in sizes.read_stages(bucket)
    ]
    changes = list(itertools.permutations(pool_sizes, 2))
    return EnginePrograms(
        empty,
        prefill,
        decode=_OnDemand(trace_decode, sorted(sizes.buckets, key=lambda bucket: (-bucket.slots, bucket.pages))),
        read=_OnDemand(trace_read, reads),
        reorder=_OnDemand(trace_reorder, changes),
        # Layers whose pools have the same shape share a program.
        move=_OnDemand(
            trace_move, [key for old, new in changes for key in needed_moves(state_with(old), new).values()]
        ),
    )

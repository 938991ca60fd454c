"""Moves the pages in use to pools of other sizes, since a step reads its pools whole."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.rollout.cache.layout import ByPool
from jaxrl.rollout.scheduler import release_unused
from jaxrl.rollout.state import EngineState, PageTable, PageTables, Sequences


def reorder_pages(
    page_size: int, sizes: ByPool, episodes: Sequences, tables: PageTables
) -> tuple[PageTables, dict[str, Int[Array, "pages"]]]:
    """Returns the owners in pools of these sizes, with the pages in use first, and where each page comes from."""
    no_episode = len(episodes.live)
    moved = {}
    sources = {}
    for name, owners in release_unused(episodes, tables, page_size).items():
        order = jnp.argsort(owners.episode == no_episode)
        source = order.take(jnp.arange(sizes.used[name]), fill_value=len(order))
        moved[name] = PageTable(
            owners.episode.take(source, fill_value=no_episode), owners.index.take(source, fill_value=0)
        )
        sources[name] = source
    return moved, sources


def move_pages(pool: Any, sources: Int[Array, "shards pages"]) -> Any:
    take = jax.vmap(lambda blocks, pages: blocks.take(pages, axis=1, mode="clip"))
    return jax.tree.map(lambda blocks: take(blocks, sources), pool)


def resized(state: EngineState, sizes: ByPool, reorder: Mapping[Any, Any], move: Mapping[Any, Any]) -> EngineState:
    """Returns the state with pools of these sizes, and frees the old ones. It runs two of `EnginePrograms`."""
    old_sizes = state.pool_sizes
    if sizes == old_sizes:
        return state
    tables, sources = reorder[old_sizes, sizes](state.episodes, state.page_tables)
    pools = state.pools
    # A layer at a time, so that there is never a second whole pool.
    for layer, key in needed_moves(state, sizes).items():
        old_pool = pools[layer]
        pools[layer] = jax.block_until_ready(move[key](old_pool, sources[state.pool_names[layer]]))
        for array in old_pool:
            array.delete()
    changed = {name: table for name, table in tables.items() if sizes.used[name] != old_sizes.used[name]}
    return state.with_pages(state.page_tables | changed, pools)


def needed_moves(state: EngineState, sizes: ByPool) -> dict[int, tuple[Any, int]]:
    """Returns, for each layer whose pool is not of these sizes, its key in `EnginePrograms.move`."""
    return {
        layer: (jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), pool), sizes.used[name])
        for layer, (name, pool) in enumerate(zip(state.pool_names, state.pools, strict=True))
        if pool and sizes.used[name] != state.pool_sizes.used[name]
    }

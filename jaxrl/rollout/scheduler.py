"""Hands out slots and pages before each step, on the device, for one shard.

Room goes to the oldest live episodes first, and last to those that wait for an environment. An episode that has no room
is preempted: it loses its pages, keeps its tokens, and recomputes them when its turn comes. Each pool holds at
least one whole episode, so the oldest always runs.

One past the last index stands for "none": `take` gives its fill value there, and a write there is dropped.
"""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.kernels.paged_cache import SlotPages
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import PageTable, PageTables, Sequences


def schedule(
    sizes: EngineSizes,
    slots: int,
    new_tokens: int,
    episodes: Sequences,
    tables: PageTables,
    wants_slot: Bool[Array, "episodes"],
    *,
    row_pages: int | None = None,
    is_reading: bool = False,
) -> tuple[Sequences, PageTables, PagedAttention]:
    """Gives slots to the episodes that want one, each with room for `new_tokens`, which must be no more than a page.

    Reading takes no room beyond the tokens that are known. No episode may need more than `row_pages`.
    """
    cached_after_step = episodes.kept + new_tokens
    if is_reading:
        cached_after_step = jnp.minimum(cached_after_step, episodes.known)
    # An episode that is read in stages keeps its claim between them.
    keeps_claim = episodes.has_much_to_read & (episodes.kept > 0) if is_reading and row_pages else False
    slot_episode, cached = _choose_running(sizes, slots, episodes, tables, wants_slot, keeps_claim, cached_after_step)
    episodes = episodes.replace(cached=cached)
    episode_slot = jnp.full(len(cached), slots).at[slot_episode].set(jnp.arange(slots), mode="drop")

    offset = cached.take(slot_episode, fill_value=0)[:, None] + jnp.arange(new_tokens)
    tokens_held = jnp.where(episode_slot < slots, cached_after_step, cached)
    new_tables = {}
    pools = {}
    for pool, most in sizes.episode_pages.used.items():
        page_counts = _pages_for(sizes, pool, tokens_held)
        owners, table = _allocate(tables[pool], page_counts, most, slot_episode, episode_slot)
        page_slot = episode_slot.take(owners.episode, fill_value=slots)
        number = owners.index
        ring = most if pool == "window" else None
        if ring:
            # Page i of a ring holds the newest of the episode's pages i, i + ring, i + 2 ring, ...
            newest = (offset[:, -1] // sizes.page_size).take(page_slot, fill_value=0)
            number = newest - (newest - owners.index) % ring
        new_tables[pool] = owners
        pools[pool] = SlotPages(table[:, :row_pages], page_slot, number * sizes.page_size, ring)
    attention = PagedAttention(
        episode=slot_episode,
        offset=offset,
        pools=pools,
        episode_slot=episode_slot.reshape(sizes.prompts, sizes.group_size),
        prompt_length=episodes.prompt_length.reshape(sizes.prompts, sizes.group_size),
        fetches_keys=is_reading,
    )
    return episodes, new_tables, attention


def _choose_running(
    sizes: EngineSizes,
    slots: int,
    episodes: Sequences,
    tables: PageTables,
    wants_slot: Bool[Array, "episodes"],
    keeps_claim: Bool[Array, "episodes"] | bool,
    cached_after_step: Int[Array, "episodes"],
) -> tuple[Int[Array, "slots"], Int[Array, "episodes"]]:
    """Returns the episode in each slot, and the tokens that each episode keeps: none if it is preempted."""
    no_episode = len(episodes.live)
    # The other arrays here are in the order of the queue.
    queue = jnp.lexsort((episodes.episode_id, ~episodes.live))
    is_next = wants_slot[queue] & (jnp.cumsum(wants_slot[queue]) <= slots)
    kept = episodes.kept[queue]
    claims_room = is_next | jnp.broadcast_to(keeps_claim, queue.shape)[queue]
    # Recomputing is wasted on an episode that would run out of room on the way, so all its known tokens have to fit.
    needed = jnp.where(claims_room, jnp.maximum(episodes.known, cached_after_step)[queue], kept)
    fits = [jnp.cumsum(_pages_for(sizes, pool, needed)) <= len(owners.episode) for pool, owners in tables.items()]
    has_room = functools.reduce(jnp.logical_and, fits)
    (running,) = jnp.nonzero(is_next & has_room, size=slots, fill_value=no_episode)
    return queue.take(running, fill_value=no_episode), episodes.cached.at[queue].set(jnp.where(has_room, kept, 0))


def _pages_for(sizes: EngineSizes, pool: str, tokens: Array) -> Array:
    # Drafts may run past the limit. What has no page is not written, and is never kept.
    return jnp.minimum(-(-tokens // sizes.page_size), sizes.episode_pages.used[pool])


def _allocate(
    owners: PageTable,
    page_counts: Int[Array, "episodes"],
    most: int,
    slot_episode: Int[Array, "slots"],
    episode_slot: Int[Array, "episodes"],
) -> tuple[PageTable, Int[Array, "slots most"]]:
    """Leaves each episode with its `page_counts` of one pool. Returns the new owners, and each slot's pages."""
    no_episode = len(episode_slot)
    slots = len(slot_episode)
    no_page = len(owners.episode)

    # Free the pages that no episode needs any more, and list the others by slot.
    is_needed = owners.index < page_counts.take(owners.episode, fill_value=0)
    page_episode = jnp.where(is_needed, owners.episode, no_episode)
    page_slot = episode_slot.take(page_episode, fill_value=slots)
    table = jnp.full((slots, most), no_page).at[page_slot, owners.index].set(jnp.arange(no_page), mode="drop")

    # Give a free page to each slot whose new tokens start one.
    last_index = page_counts.take(slot_episode, fill_value=1) - 1
    lacks_page = (slot_episode < no_episode) & (table[jnp.arange(slots), last_index] == no_page)
    (free_pages,) = jnp.nonzero(page_episode == no_episode, size=slots, fill_value=no_page)
    new_page = jnp.where(lacks_page, free_pages[jnp.cumsum(lacks_page) - 1], no_page)
    owners = PageTable(
        episode=page_episode.at[new_page].set(slot_episode, mode="drop"),
        index=owners.index.at[new_page].set(last_index, mode="drop"),
    )
    return owners, table.at[jnp.arange(slots), last_index].min(new_page)


def release_unused(episodes: Sequences, tables: PageTables, page_size: int) -> PageTables:
    """Frees the pages that hold no token which will be read again."""

    def released(owners: PageTable) -> PageTable:
        owner_tokens = episodes.kept.take(owners.episode, fill_value=0)
        is_needed = owners.index * page_size < owner_tokens
        return owners.replace(episode=jnp.where(is_needed, owners.episode, len(episodes.live)))

    return {pool: released(owners) for pool, owners in tables.items()}

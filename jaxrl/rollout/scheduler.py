"""Hands out slots and pages before each step, on the device, for one shard.

Room goes to the oldest live episodes first, and last to those that wait for an environment. One that has no room loses
its pages, keeps its tokens, and feeds them again when its turn comes. The pool holds at least one whole row, so the
oldest always runs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import PageTable, Sequences


def schedule(
    sizes: EngineSizes,
    slots: int,
    new: int,
    episodes: Sequences,
    owners: PageTable,
    wants: Bool[Array, "episodes"],
    *,
    is_reading: bool = False,
) -> tuple[Sequences, PageTable, PagedAttention]:
    """Gives a slot to those that want one, with room for `new` more tokens, which must be no more than a page.

    Reading takes no room beyond the tokens that are known.
    """
    no_episode = len(episodes.live)
    no_slot = slots
    no_page = len(owners.episode)

    def pages_for(tokens: Array) -> Array:
        # Drafts may run past the limit. What has no page is not written, and is never kept.
        return jnp.minimum(-(-tokens // sizes.page_size), sizes.pages_per_row)

    after_step = jnp.minimum(episodes.kept + new, episodes.known) if is_reading else episodes.kept + new
    queue = jnp.lexsort((episodes.number, ~episodes.live))
    is_next = wants[queue] & (jnp.cumsum(wants[queue]) <= slots)
    kept = episodes.kept[queue]
    # Catching up is wasted on an episode that would run out of room on the way.
    needed = pages_for(jnp.where(is_next, jnp.maximum(episodes.known, after_step)[queue], kept))
    has_room = jnp.cumsum(needed) <= no_page
    (running,) = jnp.nonzero(is_next & has_room, size=slots, fill_value=no_episode)
    slot_episode = queue.take(running, fill_value=no_episode)
    episode_slot = jnp.full(no_episode, no_slot).at[slot_episode].set(jnp.arange(slots), mode="drop")
    episodes = episodes.replace(cached=episodes.cached.at[queue].set(jnp.where(has_room, kept, 0)))

    held = pages_for(jnp.where(episode_slot < no_slot, after_step, episodes.cached))
    owner = jnp.where(owners.index < held.take(owners.episode, fill_value=0), owners.episode, no_episode)
    table = jnp.full((slots, sizes.pages_per_row), no_page)
    table = table.at[episode_slot.take(owner, fill_value=no_slot), owners.index].set(jnp.arange(no_page), mode="drop")

    last_index = held.take(slot_episode, fill_value=1) - 1
    lacks_page = (slot_episode < no_episode) & (table[jnp.arange(slots), last_index] == no_page)
    (free,) = jnp.nonzero(owner == no_episode, size=slots, fill_value=no_page)
    granted = jnp.where(lacks_page, free[jnp.cumsum(lacks_page) - 1], no_page)
    owners = PageTable(
        episode=owner.at[granted].set(slot_episode, mode="drop"),
        index=owners.index.at[granted].set(last_index, mode="drop"),
    )
    attention = PagedAttention(
        episode=slot_episode,
        offset=episodes.cached.take(slot_episode, fill_value=0)[:, None] + jnp.arange(new),
        page_table=table.at[jnp.arange(slots), last_index].min(granted),
        page_slot=episode_slot.take(owners.episode, fill_value=no_slot),
        page_offset=owners.index * sizes.page_size,
        episode_slot=episode_slot.reshape(sizes.prompts, sizes.group_size),
        prompt_length=episodes.prompt_length.reshape(sizes.prompts, sizes.group_size),
        fetches_keys=is_reading,
    )
    return episodes, owners, attention


def reorder_pages(
    page_size: int, pages: int, episodes: Sequences, owners: PageTable
) -> tuple[PageTable, Int[Array, "pages"]]:
    """Returns the owners of a pool of another size, with the pages in use first, and where each page comes from."""
    no_episode = len(episodes.live)
    owners = release_unused(episodes, owners, page_size)
    order = jnp.argsort(owners.episode == no_episode)
    sources = order.take(jnp.arange(pages), fill_value=len(order))
    moved = PageTable(owners.episode.take(sources, fill_value=no_episode), owners.index.take(sources, fill_value=0))
    return moved, sources


def release_unused(episodes: Sequences, owners: PageTable, page_size: int) -> PageTable:
    """Frees the pages that hold no token which will be read again."""
    held = episodes.kept.take(owners.episode, fill_value=0)
    return owners.replace(episode=jnp.where(owners.index * page_size < held, owners.episode, len(episodes.live)))

"""Hands out slots and pages before each step, on the device, for one shard.

The oldest live episodes run, as many as have a slot and room for their pages. Any other loses its pages, keeps its
tokens, and feeds them again when its turn comes. The pool holds at least one whole row, so the oldest always runs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.kernels.paged_attention import PagedAttention
from jaxrl.rollout.sizes import SamplerSizes
from jaxrl.rollout.state import Episodes, PageOwners


def schedule(
    sizes: SamplerSizes,
    slots: int,
    new: int,
    episodes: Episodes,
    owners: PageOwners,
    prompt_length: Int[Array, "prompts"],
) -> tuple[Episodes, PageOwners, PagedAttention]:
    """Makes room for `new` more tokens in each slot, which must be no more than a page."""
    no_episode, no_slot, no_page = len(episodes.live), slots, len(owners.episode)

    queue = jnp.argsort(jnp.where(episodes.live, episodes.number, jnp.iinfo(jnp.int32).max))[:slots]
    # Drafts may run past the limit. What has no page is not written, and is never kept.
    last_index = jnp.minimum((episodes.cached[queue] + new - 1) // sizes.page_size, sizes.pages_per_row - 1)
    runs = episodes.live[queue] & (jnp.cumsum(last_index + 1) <= no_page)
    slot_episode = jnp.where(runs, queue, no_episode)
    episode_slot = jnp.full(no_episode, no_slot).at[slot_episode].set(jnp.arange(slots), mode="drop")
    episodes = episodes.replace(cached=jnp.where(episode_slot < no_slot, episodes.cached, 0))

    page_slot = episode_slot.take(owners.episode, fill_value=no_slot)
    page_slot = jnp.where(owners.index <= last_index.take(page_slot, fill_value=-1), page_slot, no_slot)
    table = jnp.full((slots, sizes.pages_per_row), no_page)
    table = table.at[page_slot, owners.index].set(jnp.arange(no_page), mode="drop")

    lacks_page = runs & (table[jnp.arange(slots), last_index] == no_page)
    (free,) = jnp.nonzero(page_slot == no_slot, size=slots, fill_value=no_page)
    granted = jnp.where(lacks_page, free[jnp.cumsum(lacks_page) - 1], no_page)
    table = table.at[jnp.arange(slots), last_index].min(granted, mode="drop")
    page_slot = page_slot.at[granted].set(jnp.arange(slots), mode="drop")
    owners = PageOwners(
        episode=slot_episode.take(page_slot, fill_value=no_episode),
        index=owners.index.at[granted].set(last_index, mode="drop"),
    )
    attention = PagedAttention(
        episode=slot_episode,
        offset=episodes.cached[queue, None] + jnp.arange(new),
        page_table=table,
        page_slot=page_slot,
        page_offset=owners.index * sizes.page_size,
        episode_slot=episode_slot.reshape(sizes.prompts, sizes.group_size),
        prompt_length=prompt_length,
    )
    return episodes, owners, attention


def release_unused(episodes: Episodes, owners: PageOwners, page_size: int) -> PageOwners:
    """Frees the pages that hold no token of a live episode."""
    held = jnp.where(episodes.live, episodes.cached, 0).take(owners.episode, fill_value=0)
    return owners.replace(episode=jnp.where(owners.index * page_size < held, owners.episode, len(episodes.live)))

"""Runs the compiled decode loop on the device: schedule, step, repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxrl.data.packing import per_pack
from jaxrl.kernels.recurrent.paged import PendingUpdate
from jaxrl.rollout.buckets import DecodeBucket
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep
from jaxrl.rollout.scheduler import release_unused, schedule
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState, PageTables, Sequences


class _Carry(NamedTuple):
    """The part of `EngineState` that a step changes."""

    episodes: Sequences
    page_tables: PageTables
    pools: list[Any]


def decode(
    step: DecodeStep,
    sizes: EngineSizes,
    bucket: DecodeBucket,
    inputs: DecodeInputs,
    state: EngineState,
    stop_at_live: Int[Array, ""],
) -> EngineState:
    """Runs up to `sizes.steps_per_call` decode steps, until no shard has more than `stop_at_live` live episodes."""
    scheduler = functools.partial(schedule, sizes, bucket.slots, sizes.tokens_per_slot, row_pages=bucket.row_pages)
    model_step = functools.partial(step, inputs)

    def one_step(_: Array, carry: _Carry) -> _Carry:
        return _schedule_and_step(scheduler, model_step, state, carry, carry.episodes.live)

    def should_continue(loop: tuple[Any, _Carry]) -> Array:
        steps_done, carry = loop
        has_steps_left = steps_done + sizes.steps_per_check <= sizes.steps_per_call
        return has_steps_left & (carry.episodes.live.sum(1).max() > stop_at_live)

    def steps_until_check(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        steps_done, carry = loop
        return steps_done + sizes.steps_per_check, jax.lax.fori_loop(0, sizes.steps_per_check, one_step, carry)

    return _while_loop(should_continue, steps_until_check, 0, state, sizes.page_size)


def read(
    step: DecodeStep, sizes: EngineSizes, row_pages: int | None, inputs: DecodeInputs, state: EngineState
) -> EngineState:
    """Prefills runs of known tokens into pages, in chunks: observations, and the tokens of preempted episodes.

    It reads no further than `row_pages` into any episode.
    """
    scheduler = functools.partial(
        schedule, sizes, sizes.read_slots, sizes.read_tokens, row_pages=row_pages, is_reading=True
    )
    model_step = functools.partial(step.read, inputs)

    def wants_slot(episodes: Sequences) -> Array:
        if row_pages is None:
            return episodes.has_much_to_read
        chunk_end = jnp.minimum(episodes.cached + sizes.read_tokens, episodes.known)
        return episodes.has_much_to_read & (chunk_end <= row_pages * sizes.page_size)

    def should_continue(loop: tuple[Any, _Carry]) -> Array:
        made_progress, carry = loop
        return made_progress & wants_slot(carry.episodes).any()

    def one_step(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        _, before = loop
        after = _schedule_and_step(scheduler, model_step, state, before, wants_slot(before.episodes))
        # The episodes that are left may have no room in the page pool yet.
        made_progress = (after.episodes.cached > before.episodes.cached).any()
        return made_progress, after

    return _while_loop(should_continue, one_step, True, state, sizes.page_size)


def _schedule_and_step(
    scheduler: Callable, model_step: Callable, state: EngineState, carry: _Carry, wants_slot: Array
) -> _Carry:
    episodes, page_tables, attention = jax.vmap(scheduler)(carry.episodes, carry.page_tables, wants_slot)
    caches = state.with_pages(page_tables, carry.pools).caches
    episodes, new_caches = model_step(episodes, attention, caches)
    kept_tokens = per_pack(episodes.cached, attention.episode) - attention.offset[..., 0]
    pools = [
        attention.recurrence().commit(old, new, kept_tokens) if isinstance(new, PendingUpdate) else new.pages
        for old, new in zip(caches, new_caches, strict=True)
    ]
    return _Carry(episodes, page_tables, pools)


def _while_loop(condition: Callable, body: Callable, initial: Any, state: EngineState, page_size: int) -> EngineState:
    """Frees unused pages, then loops over `(initial, carry)`. The prompt pool is only read, so it is not carried."""
    page_tables = jax.vmap(release_unused, (0, 0, None))(state.episodes, state.page_tables, page_size)
    carry = _Carry(state.episodes, page_tables, state.pools)
    _, carry = jax.lax.while_loop(condition, body, (initial, carry))
    return state.replace(episodes=carry.episodes).with_pages(carry.page_tables, carry.pools)

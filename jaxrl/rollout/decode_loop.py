"""The compiled decode loop: schedule, step, repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jaxtyping import Array, Int

from jaxrl.kernels.paged_attention import KVBlocks
from jaxrl.rollout.buckets import STEPS_PER_CALL
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep
from jaxrl.rollout.scheduler import release_unused, schedule
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState, PageTable, Sequences


class _Carry(NamedTuple):
    episodes: Sequences
    owners: PageTable
    pools: list[KVBlocks]


def decode(
    step: DecodeStep, sizes: EngineSizes, slots: int, inputs: DecodeInputs, state: EngineState, enough: Int[Array, ""]
) -> EngineState:
    """Runs up to `STEPS_PER_CALL` steps, until no shard has more than `enough` live episodes."""
    scheduler = functools.partial(schedule, sizes, slots, sizes.tokens_per_slot)

    def one_step(_: Array, carry: _Carry) -> _Carry:
        return _scheduled(scheduler, functools.partial(step, inputs), state, carry, carry.episodes.live)

    def goes_on(loop: tuple[Any, _Carry]) -> Array:
        return (loop[0] + sizes.steps_per_check <= STEPS_PER_CALL) & (loop[1].episodes.live.sum(1).max() > enough)

    def some_steps(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        return loop[0] + sizes.steps_per_check, jax.lax.fori_loop(0, sizes.steps_per_check, one_step, loop[1])

    return _loop(goes_on, some_steps, 0, state, sizes.page_size)


def read(step: DecodeStep, sizes: EngineSizes, inputs: DecodeInputs, state: EngineState) -> EngineState:
    """Feeds runs of known tokens in chunks: observations, and rows that lost their pages."""
    scheduler = functools.partial(schedule, sizes, sizes.read_slots, sizes.read_tokens, is_reading=True)

    def goes_on(loop: tuple[Any, _Carry]) -> Array:
        return loop[0] & loop[1].episodes.has_much_to_read.any()

    def one_step(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        before = loop[1].episodes
        after = _scheduled(scheduler, functools.partial(step.read, inputs), state, loop[1], before.has_much_to_read)
        # Those that are left may have no room yet.
        return (after.episodes.cached > before.cached).any(), after

    return _loop(goes_on, one_step, True, state, sizes.page_size)


def _scheduled(scheduler: Callable, step: Callable, state: EngineState, carry: _Carry, wants: Array) -> _Carry:
    episodes, owners, attention = jax.vmap(scheduler)(carry.episodes, carry.owners, wants)
    episodes, caches = step(episodes, attention, state.with_pages(owners, carry.pools).caches)
    return _Carry(episodes, owners, [cache.pages for cache in caches])


def _loop(goes_on: Callable, body: Callable, start: Any, state: EngineState, page_size: int) -> EngineState:
    """The prompts' keys stay outside the loop, which only reads them."""
    owners = jax.vmap(release_unused, (0, 0, None))(state.episodes, state.owners, page_size)
    _, carry = jax.lax.while_loop(goes_on, body, (start, _Carry(state.episodes, owners, state.pools)))
    return state.replace(episodes=carry.episodes).with_pages(carry.owners, carry.pools)

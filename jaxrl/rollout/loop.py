"""The compiled decode loop: schedule, step, repeat."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Traced
from jaxtyping import Array, Int

from jaxrl.data.packing import blank_packs
from jaxrl.kernels.paged_attention import LayerCache, Pool
from jaxrl.rollout.scheduler import release_unused, schedule
from jaxrl.rollout.sizes import SamplerSizes, Stage
from jaxrl.rollout.state import Episodes, PageOwners, SamplerState, state_shapes
from jaxrl.rollout.step import Inputs, NewPrompts, PlainStep
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.programs import trace_zeros
from jaxrl.sharding.rules import BATCH

# The loop returns to the host this often, to take in new prompts, to change size, and to notice Ctrl-C.
STEPS_PER_CALL = 32
Program = str | Stage | tuple[str, int]


class _Carry(NamedTuple):
    episodes: Episodes
    owners: PageOwners
    pages: list[Pool]


def decode(
    step: PlainStep, sizes: SamplerSizes, stage: Stage, inputs: Inputs, state: SamplerState, enough: Int[Array, ""]
) -> SamplerState:
    """Runs up to `STEPS_PER_CALL` steps, until no shard has more than `enough` live episodes."""
    scheduled = functools.partial(_scheduled, sizes, stage.slots, sizes.tokens_per_slot, state)

    def one_step(_: Array, carry: _Carry) -> _Carry:
        return scheduled(functools.partial(step, inputs), carry, carry.episodes.live)

    def goes_on(loop: tuple[Any, _Carry]) -> Array:
        return (loop[0] + sizes.steps_per_check <= STEPS_PER_CALL) & (loop[1].episodes.live.sum(1).max() > enough)

    def some_steps(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        return loop[0] + sizes.steps_per_check, jax.lax.fori_loop(0, sizes.steps_per_check, one_step, loop[1])

    return _in_pool(sizes, stage.pages, state, lambda carry: jax.lax.while_loop(goes_on, some_steps, (0, carry))[1])


def read(step: PlainStep, sizes: SamplerSizes, pool: int, inputs: Inputs, state: SamplerState) -> SamplerState:
    """Feeds long runs of known tokens, such as observations, many at a time. The decode loop feeds what is left."""
    scheduled = functools.partial(_scheduled, sizes, -(-sizes.slots // 4), sizes.read_tokens, state)

    def goes_on(loop: tuple[Any, _Carry]) -> Array:
        return loop[0] & loop[1].episodes.has_much_to_read(sizes.read_tokens).any()

    def one_step(loop: tuple[Any, _Carry]) -> tuple[Any, _Carry]:
        before = loop[1].episodes
        after = scheduled(functools.partial(step.read, inputs), loop[1], before.has_much_to_read(sizes.read_tokens))
        # Those that are left may have no room yet.
        return (after.episodes.cached > before.cached).any(), after

    return _in_pool(sizes, pool, state, lambda carry: jax.lax.while_loop(goes_on, one_step, (True, carry))[1])


def _scheduled(
    sizes: SamplerSizes, slots: int, new: int, state: SamplerState, step: Callable, carry: _Carry, wants: Array
) -> _Carry:
    episodes, owners, attention = jax.vmap(functools.partial(schedule, sizes, slots, new))(*carry[:2], wants)
    episodes, caches = step(episodes, attention, _caches(state, carry.pages))
    return _Carry(episodes, owners, [cache.pages for cache in caches])


def _caches(state: SamplerState, pages: list[Pool]) -> list[LayerCache]:
    return [LayerCache(cache.prompts, pool) for cache, pool in zip(state.caches, pages, strict=True)]


def _in_pool(sizes: SamplerSizes, pool: int, state: SamplerState, run: Callable[[_Carry], _Carry]) -> SamplerState:
    """Attention reads its whole pool, so `run` may get a smaller one: the pages in use, and some free ones."""
    owners = jax.vmap(release_unused, (0, 0, None))(state.episodes, state.owners, sizes.page_size)
    pages = [cache.pages for cache in state.caches]
    if pool == sizes.pages:
        episodes, owners, pages = run(_Carry(state.episodes, owners, pages))
    else:
        chosen = jnp.argsort(owners.episode == state.episodes.live.shape[1], axis=1)[:, :pool]
        episodes, *part = run(_Carry(state.episodes, *_take((owners, pages), chosen)))
        owners, pages = _put_back([owners, pages], chosen, part)
    return SamplerState(episodes, owners, _caches(state, pages))


def _over_pages(function: Any, array: Array, chosen: Int[Array, "shards pages"], *rest: Array) -> Array:
    """Applies `function` along the axis of pages, which comes after that of shards and, in a pool, that of heads."""
    if array.ndim > 2:
        function = jax.vmap(function, (0, None, *(0 for _ in rest)))
    return jax.vmap(function)(array, chosen, *rest)


def _take(tree: Any, chosen: Array) -> Any:
    return jax.tree.map(lambda array: _over_pages(lambda pages, at: pages[at], array, chosen), tree)


def _put_back(tree: Any, chosen: Array, part: Any) -> Any:
    def put(pages: Array, at: Array, new: Array) -> Array:
        return pages.at[at].set(new, unique_indices=True)

    return jax.tree.map(lambda array, new: _over_pages(put, array, chosen, new), tree, part)


def trace_programs(step: PlainStep, sizes: SamplerSizes, mesh: AnyMesh) -> dict[Program, Traced]:
    """Returns all that a sampler runs: "empty", "start", and the loops that decode and read. Nothing is allocated."""

    def array(shape: tuple[int, ...], dtype: Any, spec: jax.P) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    model, state = step.served.model, state_shapes(step.served, sizes, mesh)
    inputs = Inputs(
        params=step.served.shapes(mesh),
        key=array((), jax.eval_shape(jax.random.key, 0).dtype, jax.P()),
        stops=array((model.spec.vocab_size,), bool, jax.P()),
    )
    per_prompt = array((sizes.shards, sizes.prefill_prompts), jnp.int32, BATCH)
    packs = jax.tree.map(lambda leaf: array(leaf.shape, leaf.dtype, BATCH), blank_packs(sizes.prefill_shape, model))
    prompts = NewPrompts(packs, array((*per_prompt.shape, sizes.prompt_width), jnp.int32, BATCH), *[per_prompt] * 3)
    jit = functools.partial(jax.jit, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, state))
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        programs: dict[Program, Traced] = {
            "empty": trace_zeros(state),
            "start": jit(step.start, donate_argnums=1).trace(inputs, state, prompts),
        }
        for stage in sizes.stages:
            loop = jit(functools.partial(decode, step, sizes, stage), donate_argnums=1)
            programs[stage] = loop.trace(inputs, state, array((), jnp.int32, jax.P()))
        for pool in sizes.read_pools:
            programs["read", pool] = jit(functools.partial(read, step, sizes, pool), donate_argnums=1).trace(
                inputs, state
            )
    return programs

"""The compiled decode loop: schedule, step, repeat."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.stages import Traced
from jaxtyping import Array, Int

from jaxrl.data.packing import blank_packs
from jaxrl.kernels.paged_attention import LayerCache, Pool
from jaxrl.rollout.scheduler import release_unused, schedule
from jaxrl.rollout.sizes import SamplerSizes, Stage
from jaxrl.rollout.state import PageOwners, SamplerState, state_shapes
from jaxrl.rollout.step import Inputs, NewPrompts, PlainStep
from jaxrl.sharding.mesh import AnyMesh
from jaxrl.sharding.programs import trace_zeros
from jaxrl.sharding.rules import BATCH

# The loop returns to the host this often, to take in new prompts, to change size, and to notice Ctrl-C.
STEPS_PER_CALL = 32


def decode(
    step: PlainStep, sizes: SamplerSizes, stage: Stage, inputs: Inputs, state: SamplerState, enough: Int[Array, ""]
) -> SamplerState:
    """Runs up to `STEPS_PER_CALL` steps, until no shard has more than `enough` live episodes."""
    owners = jax.vmap(release_unused, (0, 0, None))(state.episodes, state.owners, sizes.page_size)
    pages = [cache.pages for cache in state.caches]
    if stage.pages == sizes.pages:
        episodes, owners, pages = _run(step, sizes, stage.slots, inputs, state, enough, owners, pages)
    else:
        # Attention reads its whole pool, so it gets a smaller one: the pages in use, and some free ones.
        chosen = jnp.argsort(owners.episode == state.episodes.live.shape[1], axis=1)[:, : stage.pages]
        episodes, new_owners, new_pages = _run(
            step, sizes, stage.slots, inputs, state, enough, _take(owners, chosen), _take(pages, chosen)
        )
        owners, pages = _put_back(owners, chosen, new_owners), _put_back(pages, chosen, new_pages)
    caches = [LayerCache(cache.prompts, pool) for cache, pool in zip(state.caches, pages, strict=True)]
    return state.replace(episodes=episodes, owners=owners, caches=caches)


def _run(
    step: PlainStep,
    sizes: SamplerSizes,
    slots: int,
    inputs: Inputs,
    state: SamplerState,
    enough: Array,
    owners: PageOwners,
    pages: list[Pool],
) -> tuple:
    schedule_shards = jax.vmap(functools.partial(schedule, sizes, slots, step.tokens_per_slot))

    def one_step(_: Array, carry: tuple) -> tuple:
        episodes, owners, pages = carry
        episodes, owners, attention = schedule_shards(episodes, owners, state.prompt_length)
        caches = [LayerCache(cache.prompts, pool) for cache, pool in zip(state.caches, pages, strict=True)]
        episodes, caches = step(inputs, episodes, attention, caches)
        return episodes, owners, [cache.pages for cache in caches]

    def goes_on(loop: tuple) -> Array:
        steps, (episodes, _, _) = loop
        return (steps + sizes.steps_per_check <= STEPS_PER_CALL) & (episodes.live.sum(1).max() > enough)

    def some_steps(loop: tuple) -> tuple:
        return loop[0] + sizes.steps_per_check, jax.lax.fori_loop(0, sizes.steps_per_check, one_step, loop[1])

    return jax.lax.while_loop(goes_on, some_steps, (0, (state.episodes, owners, pages)))[1]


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


def trace_programs(step: PlainStep, sizes: SamplerSizes, mesh: AnyMesh) -> dict[str | Stage, Traced]:
    """Returns all that a sampler runs: "empty", "start", and a decode loop for each stage. Nothing is allocated."""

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
        programs: dict[str | Stage, Traced] = {
            "empty": trace_zeros(state),
            "start": jit(step.start, donate_argnums=1).trace(inputs, state, prompts),
        }
        for stage in sizes.stages:
            loop = jit(functools.partial(decode, step, sizes, stage), donate_argnums=1)
            programs[stage] = loop.trace(inputs, state, array((), jnp.int32, jax.P()))
    return programs

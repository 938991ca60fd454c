"""The host's side of sampling: it keeps the compiled loop at work until a desk has all that it wants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.models.tuning import Params, Weights
from jaxrl.rollout.desk import Desk, OneTurnDesk, Rollout
from jaxrl.rollout.programs import SamplerPrograms, sampler_programs
from jaxrl.rollout.sizes import SamplerSizes
from jaxrl.rollout.stages import STEPS_PER_CALL, choose_stage
from jaxrl.rollout.state import SamplerState
from jaxrl.rollout.step import Inputs, NewPrompts, PlainStep
from jaxrl.rollout.stops import Stops
from jaxrl.rollout.turns import Partner, TurnsDesk, WithoutReply
from jaxrl.rollout.viewer import Viewer
from jaxrl.sharding import hosts
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.stopping import SIGNALS


def sample(
    step: PlainStep,
    sizes: SamplerSizes,
    mesh: Mesh,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    key: PRNGKeyArray,
    stops: Stops,
    keep_features: bool = False,
    partners: Sequence[Partner] | None = None,
    in_lockstep: bool = False,
) -> Rollout:
    """Samples a group for each prompt. `params` are in the sampler's layout and the model's compute type.

    `partners` has one for each episode, who gives it the context of each turn; `sizes` then need a stream.
    `in_lockstep`, the time that they take has no part in what is computed when.
    The cache lives only as long as this call, and so do the features of pictures, without `keep_features`.
    """
    hosts.require_same(
        (sizes, prompts), "have different prompts or sizes. Give all the same files, and devices of one kind."
    )
    is_stop = np.isin(np.arange(step.served.model.spec.vocab_size), list(stops.ids))
    inputs = Inputs(params, hosts.place_key(key, mesh), hosts.place(is_stop, jax.NamedSharding(mesh, jax.P())))
    see = functools.partial(Viewer(step.served.model, Weights({}, params), mesh, step.kernel).sight, keep=keep_features)
    desk: Desk
    if sizes.stream:
        partners = partners or [WithoutReply(list(prompt)) for prompt in prompts for _ in range(sizes.group_size)]
        desk = TurnsDesk(
            prompts, sizes, stops, step.sampling.min_new_tokens, partners, in_lockstep or hosts.count() > 1
        )
    else:
        desk = OneTurnDesk(prompts, sizes, stops, step.sampling.min_new_tokens)
    # All hosts run the tower together, so each has to know where every picture goes.
    own = None if step.served.model.spec.vision else hosts.own_packs(sizes.shards, mesh)
    advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
    with explaining_memory("sampling", advice):
        _serve(desk, sampler_programs(step, sizes, mesh), sizes, inputs, lambda: desk.admit(see, own))
    return desk.rollout()


def _serve(
    desk: Desk, programs: SamplerPrograms, sizes: SamplerSizes, inputs: Inputs, admit: Callable[[], NewPrompts]
) -> None:
    state = programs.empty()
    while not desk.is_done:
        SIGNALS.check()
        while desk.can_admit:
            started = programs.prefill(inputs, state.without_pages(), admit())
            state = started.with_pages(state.owners, state.pools)
        state = state.replace(episodes=desk.tend(state.episodes))
        counts = {
            name: hosts.fetch(getattr(state.episodes, name)) for name in ("live", "cached", "length", "unsampled")
        }
        episodes = state.episodes.replace(**counts)
        if desk.can_admit or not episodes.live.any():
            continue
        stage, enough = choose_stage(sizes.stages, *demand(sizes, counts["live"], episodes.kept, episodes.known))
        if sizes.read_pools and episodes.has_much_to_read.any():
            pages = min(pages for pages in sizes.read_pools if pages >= stage.pages)
            state = programs.read[pages](inputs, _resized(state, pages, programs))
        state = programs.decode[stage](inputs, _resized(state, stage.pages, programs), np.int32(enough))


def demand(sizes: SamplerSizes, live: np.ndarray, kept: Any, known: Any) -> tuple[int, int]:
    """Returns the slots and the pages that the busiest shard should need in the next call of the loop."""
    growth = sizes.growth(STEPS_PER_CALL)
    now, later = (
        np.minimum(-(-np.asarray(tokens) // sizes.page_size), sizes.pages_per_row)
        for tokens in (kept, np.where(live, known - 1 + growth, 0))
    )
    runs = np.argsort(np.argsort(-later, axis=1), axis=1) < sizes.slots
    # Any live episode may read all that it knows, also one that has no slot.
    after_reading = np.maximum(now, live * -(-(known - 1) // sizes.page_size))
    return min(live.sum(1).max(), sizes.slots), np.where(runs, np.maximum(now, later), after_reading).sum(1).max()


def _resized(state: SamplerState, pages: int, programs: SamplerPrograms) -> SamplerState:
    """Moves the pages in use to a pool of another size, since attention reads its whole pool. `state` is given up."""
    size = state.owners.episode.shape[1]
    if pages == size:
        return state
    owners, sources = programs.reorder[size, pages](state.episodes, state.owners)
    pools = []
    # A layer at a time, so that there is never a second whole pool.
    for old in state.pools:
        pools.append(jax.block_until_ready(programs.move[old.key.shape, pages](old, sources)))
        for half in old:
            half.delete()
    return state.with_pages(owners, pools)

"""The host's side of sampling: it keeps the compiled loop at work until a desk has all that it wants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.models.trainable import Params, SplitParams
from jaxrl.rollout.buckets import STEPS_PER_CALL, choose_bucket
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep, PrefillBatch
from jaxrl.rollout.multi_turn import Interaction, MultiTurnTracker, NoInteraction
from jaxrl.rollout.programs import EnginePrograms, engine_programs
from jaxrl.rollout.requests import RequestTracker, Rollout, SingleTurnTracker
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.vision_runner import VisionRunner
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.signals import SIGNALS


def sample(
    step: DecodeStep,
    sizes: EngineSizes,
    mesh: Mesh,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    key: PRNGKeyArray,
    stops: StopCriteria,
    keep_features: bool = False,
    interactions: Sequence[Interaction] | None = None,
    in_lockstep: bool = False,
) -> Rollout:
    """Samples a group for each prompt. `params` are in the sampler's layout and the model's compute type.

    `interactions` has one for each episode, who gives it the context of each turn; `sizes` then need a stream.
    `in_lockstep`, the time that they take has no part in what is computed when.
    The cache lives only as long as this call, and so do the features of pictures, without `keep_features`.
    """
    multihost.require_same(
        (sizes, prompts), "have different prompts or sizes. Give all the same files, and devices of one kind."
    )
    is_stop = np.isin(np.arange(step.inference_model.model.spec.vocab_size), list(stops.ids))
    inputs = DecodeInputs(
        params, multihost.place_key(key, mesh), multihost.place(is_stop, jax.NamedSharding(mesh, jax.P()))
    )
    see = functools.partial(
        VisionRunner(step.inference_model.model, SplitParams({}, params), mesh, step.kernel).vision_features,
        keep=keep_features,
    )
    tracker: RequestTracker
    if sizes.stream:
        interactions = interactions or [
            NoInteraction(list(prompt)) for prompt in prompts for _ in range(sizes.group_size)
        ]
        tracker = MultiTurnTracker(
            prompts, sizes, stops, step.sampling.min_new_tokens, interactions, in_lockstep or multihost.count() > 1
        )
    else:
        tracker = SingleTurnTracker(prompts, sizes, stops, step.sampling.min_new_tokens)
    # All hosts run the tower together, so each has to know where every picture goes.
    own = None if step.inference_model.model.spec.vision else multihost.own_packs(sizes.shards, mesh)
    advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
    with oom_hint("sampling", advice):
        _serve(tracker, engine_programs(step, sizes, mesh), sizes, inputs, lambda: tracker.admit(see, own))
    return tracker.rollout()


def _serve(
    tracker: RequestTracker,
    programs: EnginePrograms,
    sizes: EngineSizes,
    inputs: DecodeInputs,
    admit: Callable[[], PrefillBatch],
) -> None:
    state = programs.empty()
    while not tracker.is_done:
        SIGNALS.check()
        while tracker.can_admit:
            started = programs.prefill(inputs, state.without_pages(), admit())
            state = started.with_pages(state.owners, state.pools)
        state = state.replace(episodes=tracker.process_outputs(state.episodes))
        counts = {
            name: multihost.fetch(getattr(state.episodes, name)) for name in ("live", "cached", "length", "unsampled")
        }
        episodes = state.episodes.replace(**counts)
        if tracker.can_admit or not episodes.live.any():
            continue
        bucket, enough = choose_bucket(sizes.buckets, *demand(sizes, counts["live"], episodes.kept, episodes.known))
        if sizes.read_pools and episodes.has_much_to_read.any():
            pages = min(pages for pages in sizes.read_pools if pages >= bucket.pages)
            state = programs.read[pages](inputs, _resized(state, pages, programs))
        state = programs.decode[bucket](inputs, _resized(state, bucket.pages, programs), np.int32(enough))


def demand(sizes: EngineSizes, live: np.ndarray, kept: Any, known: Any) -> tuple[int, int]:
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


def _resized(state: EngineState, pages: int, programs: EnginePrograms) -> EngineState:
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

"""Generates completions. This is the host's side: it keeps the compiled decode loop at work until all are done.

The words used in this folder:

- An *episode* is one sequence: a completion, or several turns with an environment. Each prompt has a *group* of them.
- A *shard* is one part of the batch. It has its own prompts, slots and pages, and all counts are for one shard.
- The KV cache has two pools. The *prompt pool* has an *entry* for each admitted prompt, which its whole group reads.
  The *page pool* holds what follows the prompts, in *pages* of a fixed number of tokens.
- A *slot* is a place in the decode batch. A *bucket* is a number of slots and pages that the loop is compiled for.
- A *stream* holds an episode's tokens after the prompt, where not all are sampled: observations, or MemGen's latents.
- To *read* is to prefill known tokens into pages, in chunks: an observation, or the tokens of a preempted episode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.data.batch import RolloutBatch
from jaxrl.models.trainable import Params, SplitParams
from jaxrl.rollout.buckets import STEPS_PER_CALL, choose_bucket
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep, PrefillBatch
from jaxrl.rollout.multi_turn import Interaction, MultiTurnTracker, NoInteraction
from jaxrl.rollout.programs import EnginePrograms, engine_programs
from jaxrl.rollout.requests import RequestTracker, SingleTurnTracker
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.vision_runner import VisionRunner
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.signals import SIGNALS


@dataclasses.dataclass(frozen=True)
class Engine:
    """Generates with continuous batching over a paged KV cache, for training, evaluation, judges and `generate`."""

    step: DecodeStep
    """The model, and how its tokens are sampled."""
    params: Params
    """The weights, in the engine's layout and the model's compute type."""
    mesh: Mesh
    stops: StopCriteria
    keep_features: bool = False
    """Whether the features of images outlast a call, for the forward passes that follow it."""

    def generate(
        self,
        prompt_ids: Sequence[Sequence[int]],
        sizes: EngineSizes,
        key: PRNGKeyArray,
        interactions: Sequence[Interaction] | None = None,
        *,
        in_lockstep: bool = False,
    ) -> RolloutBatch:
        """Samples a group of `sizes.group_size` for each prompt. The KV cache lives only as long as this call.

        Args:
            interactions: One for each episode, to supply the context of each turn. `sizes.stream` must then be above 0.
            in_lockstep: Whether to schedule without regard to how long the interactions take, so that a run repeats.
        """
        multihost.require_same(
            (sizes, prompt_ids), "have different prompts or sizes. Give all the same files, and devices of one kind."
        )
        model = self.step.inference_model.model
        is_stop = np.isin(np.arange(model.spec.vocab_size), list(self.stops.ids))
        replicated = jax.NamedSharding(self.mesh, jax.P())
        inputs = DecodeInputs(self.params, multihost.place_key(key, self.mesh), multihost.place(is_stop, replicated))
        tracker = self._make_tracker(prompt_ids, sizes, interactions, in_lockstep)

        vision_runner = VisionRunner(model, SplitParams({}, self.params), self.mesh, self.step.kernel)
        vision_features = functools.partial(vision_runner.vision_features, keep=self.keep_features)
        # All hosts run the vision tower together, so each has to know where every image goes.
        local_shards = None if model.spec.vision else multihost.local_packs(sizes.shards, self.mesh)
        admit = functools.partial(tracker.admit, vision_features, local_shards)

        advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
        with oom_hint("sampling", advice):
            _run_until_done(tracker, engine_programs(self.step, sizes, self.mesh), sizes, inputs, admit)
        return tracker.results()

    def _make_tracker(
        self,
        prompt_ids: Sequence[Sequence[int]],
        sizes: EngineSizes,
        interactions: Sequence[Interaction] | None,
        in_lockstep: bool,
    ) -> RequestTracker:
        min_new_tokens = self.step.sampling.min_new_tokens
        if not sizes.stream:
            return SingleTurnTracker(prompt_ids, sizes, self.stops, min_new_tokens)
        if not interactions:
            interactions = [NoInteraction(list(prompt)) for prompt in prompt_ids for _ in range(sizes.group_size)]
        in_lockstep = in_lockstep or multihost.count() > 1
        return MultiTurnTracker(prompt_ids, sizes, self.stops, min_new_tokens, interactions, in_lockstep)


def _run_until_done(
    tracker: RequestTracker,
    programs: EnginePrograms,
    sizes: EngineSizes,
    inputs: DecodeInputs,
    admit: Callable[[], PrefillBatch],
) -> None:
    """Prefills waiting prompts, collects finished episodes, and decodes in the smallest bucket that holds the rest."""
    state = programs.empty()
    while not tracker.is_done:
        SIGNALS.check()
        while tracker.can_admit:
            prefilled = programs.prefill(inputs, state.without_pages(), admit())
            state = prefilled.with_pages(state.page_table, state.pools)
        state = state.replace(episodes=tracker.process_outputs(state.episodes))

        names = "live", "cached", "length", "unsampled"
        counts = {name: multihost.fetch(getattr(state.episodes, name)) for name in names}
        episodes = state.episodes.replace(**counts)
        if tracker.can_admit or not episodes.live.any():
            continue
        slots_needed, pages_needed = slots_and_pages_needed(sizes, counts["live"], episodes.kept, episodes.known)
        bucket, stop_at_live = choose_bucket(sizes.buckets, slots_needed, pages_needed)
        if sizes.read_pools and episodes.has_much_to_read.any():
            read_pages = min(pages for pages in sizes.read_pools if pages >= bucket.pages)
            state = _resize_pool(state, read_pages, programs)
            state = programs.read[read_pages](inputs, state)
        state = _resize_pool(state, bucket.pages, programs)
        state = programs.decode[bucket](inputs, state, np.int32(stop_at_live))


def slots_and_pages_needed(sizes: EngineSizes, live: np.ndarray, kept: Any, known: Any) -> tuple[int, int]:
    """Returns the slots and the pages that the busiest shard should need in the next call of the decode loop.

    `live`, `kept` and `known` are those of `Sequences`, `[shards, episodes]`.
    """

    def pages_for(tokens: Any) -> np.ndarray:
        return -(-np.asarray(tokens) // sizes.page_size)

    tokens_after_call = np.where(live, known - 1 + sizes.growth(STEPS_PER_CALL), 0)
    pages_now = np.minimum(pages_for(kept), sizes.pages_per_row)
    pages_after_call = np.minimum(pages_for(tokens_after_call), sizes.pages_per_row)
    # At worst, the longest episodes get the slots.
    length_rank = np.argsort(np.argsort(-pages_after_call, axis=1), axis=1)
    has_slot = length_rank < sizes.slots
    # Any live episode may read all its known tokens, also one that has no slot.
    pages_after_reading = np.maximum(pages_now, live * pages_for(known - 1))
    pages = np.where(has_slot, np.maximum(pages_now, pages_after_call), pages_after_reading)
    return min(live.sum(1).max(), sizes.slots), pages.sum(1).max()


def _resize_pool(state: EngineState, pages: int, programs: EnginePrograms) -> EngineState:
    """Moves the pages in use to a pool of another size, since attention reads its whole pool. Frees the old pool."""
    old_pages = state.page_table.episode.shape[1]
    if pages == old_pages:
        return state
    page_table, sources = programs.reorder[old_pages, pages](state.episodes, state.page_table)
    pools = []
    # A layer at a time, so that there is never a second whole pool.
    for old_pool in state.pools:
        new_pool = programs.move[old_pool.key.shape, pages](old_pool, sources)
        pools.append(jax.block_until_ready(new_pool))
        old_pool.key.delete()
        old_pool.value.delete()
    return state.with_pages(page_table, pools)

"""Generates completions. This is the host's side: it keeps the compiled decode loop at work until all are done.

The words used in this folder:

- An *episode* is one sequence: a completion, or several turns with an environment. Each prompt has a *group* of them.
- A *request* is a prompt with its group. A *tracker* keeps the host's account of requests.
- A *shard* is one part of the batch. It has its own prompts, slots and pages, and all counts are for one shard.
- The cache's *prompt pool* has an *entry* for each admitted prompt, which its whole group reads. What follows the
  prompts is in *pages* of a fixed number of tokens. Each kind of layer has a *pool* of them: see `cache/layout.py`.
- A *slot* is a place in the decode batch. A *bucket* is a number of slots and pages that the loop is compiled for.
- A *stream* holds an episode's tokens after the prompt, where not all are sampled: observations, or MemGen's latents.
- To *read* is to prefill known tokens into pages, in chunks: an observation, or the tokens of a preempted episode.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from jaxrl.data.batch import RolloutBatch
from jaxrl.models.trainable import Params, SplitParams
from jaxrl.rollout.buckets import DecodeBucket, choose_bucket
from jaxrl.rollout.cache.resizing import resized
from jaxrl.rollout.decode_step import DecodeInputs, DecodeStep
from jaxrl.rollout.ladder import BucketLadder
from jaxrl.rollout.programs import EnginePrograms, engine_programs
from jaxrl.rollout.requests import Interaction, Request, as_batch, group_requests
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.state import EngineState
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.multi_turn import MultiTurnTracker
from jaxrl.rollout.trackers.prefix_cache import PrefixCacheTracker
from jaxrl.rollout.trackers.single_turn import SingleTurnTracker
from jaxrl.rollout.trackers.tracker import RequestTracker, host_copy
from jaxrl.rollout.vision_runner import VisionRunner
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import oom_hint
from jaxrl.sharding.signals import SIGNALS


class Engine:
    """Generates with continuous batching over a paged KV cache: for training, evaluation, `generate` and serving.

    Requests may be submitted between any two steps. The cache lasts from the first `step` until `suspend`.

    Args:
        decode_step: The model, and how its tokens are sampled.
        params: The weights, in the engine's layout and the model's compute type.
        policy_version: Recorded with each token.
        keep_features: Whether the features of images are kept, for the forward passes that follow.
        in_lockstep: Whether to schedule without regard to how long interactions take, so that a run repeats.
        on_done: Is told, after each step of `run`, how many requests that step has finished.
    """

    def __init__(
        self,
        decode_step: DecodeStep,
        params: Params,
        mesh: Mesh,
        stops: StopCriteria,
        sizes: EngineSizes,
        *,
        policy_version: int = 0,
        keep_features: bool = False,
        in_lockstep: bool = False,
        on_done: Callable[[int], None] = lambda count: None,
    ):
        self.sizes = sizes
        self._on_done = on_done
        model = decode_step.inference_model.model
        is_stop = np.isin(np.arange(model.spec.vocab_size), list(stops.ids))
        self._inputs = DecodeInputs(params, multihost.place(is_stop, jax.NamedSharding(mesh, jax.P())))
        self._get_programs = functools.partial(engine_programs, decode_step, sizes, mesh)
        vision_runner = VisionRunner(model, SplitParams({}, params), mesh, decode_step.kernel)
        self._vision_features = functools.partial(vision_runner.vision_features, keep=keep_features)
        # All hosts run the vision tower together, so each has to know where every image goes.
        self._local_shards = None if model.spec.vision else multihost.local_packs(sizes.shards, mesh)
        self._new_tracker = functools.partial(
            _make_tracker, sizes, stops, decode_step.sampling.min_new_tokens, policy_version, in_lockstep
        )
        self._tracker = self._new_tracker()
        self._state: EngineState | None = None
        self._ladder = BucketLadder(self.programs, sizes) if sizes.per_request else None

    @property
    def is_idle(self) -> bool:
        return self._tracker.is_idle

    def submit(self, request: Request) -> None:
        """Queues a request. One that another engine has suspended goes on where it was."""
        self._tracker.submit(request)

    def step(self) -> None:
        """Decodes for one call of the compiled loop, prefills the prompts that have room, and collects what ended."""
        sizes = self.sizes
        advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
        with oom_hint("sampling", advice):
            # The programs donate the state's arrays, so nothing else may hold them.
            state, self._state = self._state, None
            if state is None:
                state = self.programs.empty()
            elif not self._tracker.can_admit:
                state = self._decode(state)
            while self._tracker.can_admit:
                prompts = self._tracker.admit().batch(self._vision_features, self._local_shards)
                prefilled = self.programs.prefill(self._inputs, state.without_pages(), prompts)
                state = prefilled.with_pages(state.page_tables, state.pools)
            self._state = state.replace(episodes=self._tracker.process_outputs(state.episodes))

    def results(self) -> list[Request]:
        """Returns the requests that are done since the last call; with sizes `per_request`, also those that grew."""
        updated, self._tracker.updated = self._tracker.updated, []
        return updated

    def suspend(self) -> None:
        """Records how far each unfinished episode has come, forgets all requests, and frees the cache."""
        if self._state and not self.is_idle:
            self._tracker.suspend(self._state.episodes)
        self._state = None
        self._tracker = self._new_tracker()

    def run(self, requests: Sequence[Request], until: Sequence[Request] | None = None) -> None:
        """Works on `requests`, the earlier ones first, until all of them are done, or all of `until`. Then suspends."""
        multihost.require_same(
            (self.sizes, [request.prompt_ids for request in requests]),
            "have different prompts or sizes. Give all the same files, and devices of one kind.",
        )
        for request in requests:
            if not request.is_done:
                self.submit(request)
        awaited = {request for request in until or requests if not request.is_done}
        while awaited:
            SIGNALS.check()
            self.step()
            done = self.results()
            awaited.difference_update(done)
            self._on_done(len(done))
        self.suspend()

    def generate(
        self, prompt_ids: Sequence[Sequence[int]], key: PRNGKeyArray, interactions: Sequence[Interaction] | None = None
    ) -> RolloutBatch:
        """Samples a group for each prompt. `interactions` has one for each episode, and needs sizes with a stream."""
        requests = group_requests(prompt_ids, self.sizes.group_size, key, interactions)
        self.run(requests)
        return as_batch(requests, self.sizes.max_new_tokens)

    @functools.cached_property
    def programs(self) -> EnginePrograms:
        return self._get_programs()

    def _decode(self, state: EngineState) -> EngineState:
        """Reads what has to be read, and decodes, in the smallest bucket that holds the live episodes."""
        sizes = self.sizes
        programs = self.programs
        episodes = host_copy(state.episodes, ["live", "cached", "length", "unsampled"])
        if not episodes.live.any():
            return state
        needed = bucket_needed(sizes, episodes.live, episodes.kept, episodes.known)
        if self._ladder:
            bucket, stop_at_live = self._ladder.choose(needed), 0
        else:
            bucket, stop_at_live = choose_bucket(sizes.buckets, needed.slots, needed.pages)
        read_pools = sizes.pools_for_reading(bucket)
        if read_pools and episodes.has_much_to_read.any():
            state = resized(state, read_pools, programs.reorder, programs.move)
            for row_pages in sizes.read_stages(bucket):
                state = programs.read[read_pools, row_pages](self._inputs, state)
        state = resized(state, sizes.pools(bucket), programs.reorder, programs.move)
        return programs.decode[bucket](self._inputs, state, np.int32(stop_at_live))


# Returns an engine whose sizes suit some prompts. An environment may write its own, so they are not known beforehand.
MakeEngine = Callable[[Sequence[Sequence[int]]], Engine]


def _make_tracker(
    sizes: EngineSizes, stops: StopCriteria, min_new_tokens: int, policy_version: int, in_lockstep: bool
) -> RequestTracker:
    if sizes.per_request:
        return PrefixCacheTracker(sizes, stops)
    if sizes.stream:
        return MultiTurnTracker(sizes, stops, min_new_tokens, policy_version, in_lockstep or multihost.count() > 1)
    return SingleTurnTracker(sizes, stops, min_new_tokens, policy_version)


def bucket_needed(sizes: EngineSizes, live: np.ndarray, kept: Any, known: Any) -> DecodeBucket:
    """Returns what the busiest shard should need in the next call of the decode loop.

    `live`, `kept` and `known` are those of `Sequences`, `[shards, episodes]`.
    """

    def pages_for(tokens: Any) -> np.ndarray:
        return -(-np.asarray(tokens) // sizes.page_size)

    tokens_after_call = np.where(live, known - 1 + sizes.growth(sizes.steps_per_call), 0)
    pages_now = np.minimum(pages_for(kept), sizes.pages_per_row)
    pages_after_call = np.minimum(pages_for(tokens_after_call), sizes.pages_per_row)
    # At worst, the longest episodes get the slots.
    length_rank = np.argsort(np.argsort(-pages_after_call, axis=1), axis=1)
    has_slot = length_rank < sizes.slots
    # Any live episode may read all its known tokens, also one that has no slot.
    pages_after_reading = np.maximum(pages_now, live * pages_for(known - 1))
    pages = np.where(has_slot, np.maximum(pages_now, pages_after_call), pages_after_reading)
    slots = min(live.sum(1).max(), sizes.slots)
    return DecodeBucket(int(slots), int(pages.sum(1).max()), int(pages_after_call.max()))

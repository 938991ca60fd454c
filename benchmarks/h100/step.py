"""The time of a whole step on one H100: each real program's count, times the calls that the real host code makes."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.stages import Compiled, Traced

from benchmarks.h100.hlo_cost import Cost, Kernel, kernels_of
from benchmarks.planned import PlannedJob
from benchmarks.workloads import GROUP_SIZE, Workload
from jaxrl.data.batch import RolloutBatch
from jaxrl.rollout.buckets import STEPS_PER_CALL, DecodeBucket, choose_bucket
from jaxrl.rollout.engine import bucket_needed
from jaxrl.rollout.requests import group_requests
from jaxrl.rollout.sizes import EngineSizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.rollout.trackers.single_turn import SingleTurnTracker
from jaxrl.sharding.compilation import trace_zeros

# Assumptions. The card idles while the host tests a loop's condition, and between two calls of the decode loop.
LOOP_TEST_SECONDS = 30e-6
DECODE_CALL_SECONDS = 2e-3


class Use(NamedTuple):
    """How a step uses one program."""

    phase: str
    traced: Traced
    calls: int
    iterations: int = 0
    """Over all calls, of each loop whose length the compiler does not know."""
    host_seconds: float = 0.0


class DecodeCall(NamedTuple):
    bucket: DecodeBucket
    steps: int


def draw_completions(workload: Workload) -> RolloutBatch:
    """Returns a rollout with the workload's lengths, from a fixed seed."""
    rng = np.random.default_rng(0)
    shape = workload.prompts * GROUP_SIZE, workload.new_tokens
    lengths = np.full(shape[0], workload.new_tokens)
    if workload.stop_one_in:
        lengths = rng.geometric(1 / workload.stop_one_in, shape[0]).clip(max=workload.new_tokens)
    vocab = workload.shape["vocab_size"]
    prompts = rng.integers(vocab, size=(workload.prompts, workload.prompt_tokens)).tolist()
    return RolloutBatch(prompts, rng.integers(vocab, size=shape), lengths)


def decode_calls(sizes: EngineSizes, lengths: np.ndarray) -> Iterator[DecodeCall]:
    """Follows the sampler's choice of size, for rows that all have a slot and their pages. Prefill draws one token."""
    drawn = 1
    while (live := lengths[None] > drawn).any():
        slots, pages, _ = bucket_needed(sizes, live, live * (drawn - 1), live * drawn)
        if live.sum() > sizes.slots or pages > sizes.pages:
            raise ValueError("The count does not follow rows that wait for a slot or for pages.")
        bucket, enough = choose_bucket(sizes.buckets, slots, pages)
        steps = 0
        while steps + sizes.steps_per_check <= STEPS_PER_CALL and (lengths > drawn + steps).sum() > enough:
            steps += sizes.steps_per_check
        yield DecodeCall(bucket, steps)
        drawn += steps


def sampling_uses(job: PlannedJob, completions: RolloutBatch) -> Iterator[Use]:
    sizes = job.plan.engine
    programs = job.sampler
    assert sizes
    tracker = SingleTurnTracker(sizes, StopCriteria())
    for request in group_requests(completions.prompt_ids, GROUP_SIZE, jax.random.key(0)):
        tracker.submit(request)
    prefills = 0
    while tracker.can_admit:
        tracker.admit()
        prefills += 1
    yield Use("prefill", programs.empty, 1)
    yield Use("prefill", programs.prefill, prefills)
    calls = list(decode_calls(sizes, completions.lengths))
    for bucket in sizes.buckets:
        steps = [call.steps for call in calls if call.bucket == bucket]
        checks = sum(steps) // sizes.steps_per_check
        yield Use("decode", programs.decode[bucket], len(steps), checks, len(steps) * DECODE_CALL_SECONDS)
    pools = [min(bucket.pages for bucket in sizes.buckets), *(call.bucket.pages for call in calls)]
    layers = len(job.policy.inference_model.cached_layers)
    for (old, new), count in collections.Counter(itertools.pairwise(pools)).items():
        if old != new:
            move = next(traced for (shape, pages), traced in programs.move.items() if (shape[2], pages) == (old, new))
            yield Use("moves", programs.reorder[old, new], count)
            yield Use("moves", move, count * layers, host_seconds=count * layers * LOOP_TEST_SECONDS)


def training_uses(job: PlannedJob, completions: RolloutBatch) -> Iterator[Use]:
    runner = job.runner
    batches = list(runner.pack(completions, completions.lengths > 0))
    for shape, update in zip(runner.sizes.shapes, job.updates, strict=True):
        targets = [(packs.first_target + packs.length).max() for packs in batches if packs.shape == shape]
        pieces = sum(math.ceil(count / runner.sizes.piece(shape)) for count in targets)
        yield Use("reference", runner.trace_outputs(shape), len(targets), pieces)
        yield Use("update", update, len(targets), pieces)
    yield Use("optimiser", trace_zeros(runner.gradient_shapes), 1)
    for traced, calls in job.optimizer_step:
        yield Use("optimiser", traced, calls)


def charged(use: Use, kernels: Sequence[Kernel], steps_per_check: int = 1) -> list[Kernel]:
    """Returns all that a step launches of a program, and the waits for the host."""

    def turns_of(loop: str) -> int:
        if "Decoder" in loop:
            raise ValueError(f"The count does not know how often this loop in a layer turns: {loop}")
        # Each row has a loop of its own only for top-p. It is counted as ending in its first round.
        return (use.iterations * steps_per_check or use.calls) if "vmap" in loop else use.iterations

    turns = {kernel.loop: turns_of(kernel.loop) for kernel in kernels if kernel.loop}
    waits = Cost(seconds=use.host_seconds + LOOP_TEST_SECONDS * sum(turns.values()))
    launched = [kernel.times(turns.get(kernel.loop, use.calls))._replace(loop="") for kernel in kernels]
    return [*launched, Kernel("waiting for the host", waits)]


def count_step(
    job: PlannedJob, completions: RolloutBatch, compile_program: Callable[[str, Traced], Compiled]
) -> dict[str, list[Kernel]]:
    """Returns the kernels of each phase. A program that the step never calls is still compiled, for its memory."""
    assert job.plan.engine
    phases = collections.defaultdict[str, list[Kernel]](list)
    charge = functools.partial(charged, steps_per_check=job.plan.engine.steps_per_check)
    for use in itertools.chain(sampling_uses(job, completions), training_uses(job, completions)):
        phases[use.phase] += charge(use, kernels_of(compile_program(use.phase, use.traced).as_text()))
    return phases

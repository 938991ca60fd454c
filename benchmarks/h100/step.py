"""The time of a whole step on one H100: each real program's count, times the calls that the real host code makes."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.stages import Compiled, Traced

from benchmarks.h100.hlo_cost import Cost, Kernel, kernels_of
from benchmarks.h100.rehearsal import Call
from benchmarks.planned import PlannedJob
from benchmarks.workloads import GROUP_SIZE, Workload
from jaxrl.data.batch import RolloutBatch
from jaxrl.rollout.cache.resizing import needed_moves
from jaxrl.rollout.state import state_shapes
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


def draw_completions(workload: Workload, seed: int) -> RolloutBatch:
    """Returns a rollout with the workload's lengths."""
    rng = np.random.default_rng(seed)
    shape = workload.prompts * GROUP_SIZE, workload.new_tokens
    lengths = np.full(shape[0], workload.new_tokens)
    if workload.stop_one_in:
        lengths = rng.geometric(1 / workload.stop_one_in, shape[0]).clip(max=workload.new_tokens)
    vocab = workload.shape["vocab_size"]
    prompts = rng.integers(vocab, size=(workload.prompts, workload.prompt_tokens)).tolist()
    return RolloutBatch(prompts, rng.integers(vocab, size=shape), lengths)


def sampling_uses(job: PlannedJob, calls: Sequence[Call]) -> Iterator[Use]:
    sizes = job.plan.engine
    programs = job.sampler
    assert sizes

    def iterations(program: str, key: Any = None) -> list[int]:
        return [call.iterations for call in calls if (call.program, call.key) == (program, key)]

    yield Use("prefill", programs.empty, len(iterations("empty")))
    yield Use("prefill", programs.prefill, len(iterations("prefill")))
    for key, traced in programs.read.items():
        if passes := iterations("read", key):
            yield Use("recomputing", traced, len(passes), sum(passes))
    for bucket, traced in programs.decode.items():
        steps = iterations("decode", bucket)
        checks = sum(steps) // sizes.steps_per_check
        yield Use("decode", traced, len(steps), checks, len(steps) * DECODE_CALL_SECONDS)
    for key, reorder in programs.reorder.items():
        if count := len(iterations("reorder", key)):
            yield Use("moves", reorder, count)
    moves = collections.Counter[Any]()
    for call in calls:
        if call.program == "reorder":
            old, new = call.key
            moves.update(needed_moves(state_shapes(job.policy.inference_model, sizes, job.mesh, old), new).values())
    for key, move in programs.move.items():
        if count := moves[key]:
            yield Use("moves", move, count, host_seconds=count * LOOP_TEST_SECONDS)


def training_uses(job: PlannedJob, rollouts: Sequence[RolloutBatch]) -> Iterator[Use]:
    runner = job.runner
    targets_by_shape = collections.defaultdict(list)
    for rollout in rollouts:
        for packs in runner.pack(rollout, rollout.lengths > 0):
            targets_by_shape[packs.shape].append((packs.first_target + packs.length).max())
    for shape, update in zip(runner.sizes.shapes, job.updates, strict=True):
        targets = targets_by_shape[shape]
        pieces = sum(math.ceil(count / runner.sizes.piece(shape)) for count in targets)
        yield Use("reference", runner.trace_outputs(shape), len(targets), pieces)
        yield Use("update", update, len(targets), pieces)
    yield Use("optimiser", trace_zeros(runner.gradient_shapes), len(rollouts))
    for traced, calls in job.optimizer_step:
        yield Use("optimiser", traced, calls * len(rollouts))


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
    job: PlannedJob,
    rollouts: Sequence[RolloutBatch],
    calls: Sequence[Call],
    compile_program: Callable[[str, Traced], Compiled],
) -> dict[str, list[Kernel]]:
    """Returns each phase's kernels in a mean step. A program that is never called is still compiled, for its memory."""
    assert job.plan.engine
    phases = collections.defaultdict[str, list[Kernel]](list)
    charge = functools.partial(charged, steps_per_check=job.plan.engine.steps_per_check)
    for use in itertools.chain(sampling_uses(job, calls), training_uses(job, rollouts)):
        kernels = charge(use, kernels_of(compile_program(use.phase, use.traced).as_text()))
        phases[use.phase] += [kernel.times(1 / len(rollouts)) for kernel in kernels]
    return phases

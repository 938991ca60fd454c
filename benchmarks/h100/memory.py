"""The peak memory of a job's programs, as compiled for H100s, beside its plan."""

from collections.abc import Callable
from typing import NamedTuple

from jax.stages import Compiled, Traced

from benchmarks.planned import PlannedJob
from jaxrl.models.trainable import tower_of
from jaxrl.rollout.state import state_shapes
from jaxrl.sharding.rules import bytes_per_device


class Peak(NamedTuple):
    """Bytes on each card."""

    compiled: int
    planned: int


def working_bytes(program: Compiled) -> int:
    """Returns what a call needs beside its arguments."""
    memory = program.memory_analysis()
    assert memory
    return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes


def peaks(job: PlannedJob, compile_program: Callable[[str, Traced], Compiled]) -> dict[str, Peak]:
    """Returns each phase's peak: the arrays that it holds, and the most that one of its programs works in.

    The arrays are counted from their shapes, and the rest is XLA's own figure. Decoding is taken at its full size.
    """
    plan = job.plan
    runner = job.runner
    sampler = job.sampler
    assert plan.engine
    always = sum(plan.always.values())

    def most(name: str, *programs: Traced) -> int:
        return max((working_bytes(compile_program(name, program)) for program in programs), default=0)

    state = state_shapes(job.policy.inference_model, plan.engine, job.mesh, plan.engine.pools(plan.engine.buckets[0]))
    sampling = job.policy.inference_model.copied_bytes(job.mesh) + bytes_per_device(state)
    smaller = max((bucket.pages for bucket in plan.engine.buckets if bucket.pages < plan.engine.pages), default=0)
    sampling += max(
        most("prefill", sampler.prefill),
        most("decode", sampler.decode[plan.engine.buckets[0]]),
        most("read", *sampler.read.values()),
        # A move holds one layer of the smaller pool beside the full one.
        max(map(bytes_per_device, state.pools)) * smaller // plan.engine.pages,
    )
    # A mixture's update takes many minutes to compile, and its other shapes hold no more tokens.
    micro_batch = most("update", *job.updates[: 1 if job.policy.model.spec.mixtures else None])
    if plan.update.local_axes:
        micro_batch = max(micro_batch, most("the gradients' sum", runner.trace_local_end()))
        micro_batch += most("gathering", runner.trace_local_start())
    optimizer = most("optimiser", *(traced for traced, _ in job.optimizer_step))
    updating = bytes_per_device(runner.gradient_shapes) + max(micro_batch, optimizer)
    if job.policy.model.spec.vision:
        sampling += most("the tower", job.trace_tower(backward=False))
        updating += most("the tower", job.trace_tower(backward=bool(tower_of(runner.gradient_shapes))))
    return {
        phase: Peak(always + compiled, always + sum(plan.phases[phase].values()))
        for phase, compiled in (("sampling", sampling), ("updating", updating))
    }

"""Compiles jaxrl's real programs for H100s, at full size, and prints one JSON object a line. Nothing is run or timed.

A workload's line has the counted time of a step beside its floor. Every line has the compiled peak memory of a card
beside the plan. What is being compiled, and with --top the costliest kernels, go to stderr.
"""

import argparse
import json
import logging
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from jax.stages import Compiled, Traced

from benchmarks.floor import Rates, floor_seconds
from benchmarks.h100.deviceless import H100, as_on_gpu, compile_for_h100, h100_mesh
from benchmarks.h100.hlo_cost import BYTES_PER_SECOND, FLOPS_PER_SECOND, LAUNCH_SECONDS, report, total
from benchmarks.h100.memory import peaks
from benchmarks.h100.rehearsal import rehearse
from benchmarks.h100.step import count_step, draw_completions
from benchmarks.planned import PlannedJob
from benchmarks.workloads import QWEN2_5_VL_3B, QWEN3_8B, QWEN3_30B_A3B, WORKLOADS
from jaxrl.config.loading import load_config
from jaxrl.sharding.devices import GIB, MEMORY_FRACTION, Device
from jaxrl.sharding.mesh import AXES, mesh_shape

RATES = Rates("H100", "bfloat16", FLOPS_PER_SECOND, BYTES_PER_SECOND)


class Case(NamedTuple):
    shape: dict[str, Any]
    cards: int
    prompt_tokens: int
    config: str | None = None
    settings: dict[str, Any] | None = None
    card_bytes: int = H100["device_memory_size"]


CASES = {
    **{
        name: Case(workload.shape | {"tie_word_embeddings": True}, 1, workload.prompt_tokens, None, workload.settings)
        for name, workload in WORKLOADS.items()
        if workload.dtype == "bfloat16"
    },
    "8b": Case(QWEN3_8B, 8, 1024, settings={"rollout": {"prompts": 64, "max_new_tokens": 4096}}),
    "3b-vl": Case(QWEN2_5_VL_3B, 1, 1024, config="geometry3k-qwen2.5-vl-3b-lora", card_bytes=24 * GIB),
    "30b": Case(QWEN3_30B_A3B, 32, 2048, config="qwen3-30b-a3b-dapo"),
}


class Compiler:
    """Compiles each program of a case once, for its time and for its memory."""

    def __init__(self, case: str):
        self._case = case
        self._done: dict[int, tuple[Traced, Compiled]] = {}

    def __call__(self, phase: str, traced: Traced) -> Compiled:
        if id(traced) not in self._done:
            start = time.perf_counter()
            self._done[id(traced)] = traced, compile_for_h100(traced.lower())
            if (seconds := time.perf_counter() - start) > 5:
                print(f"{self._case}: compiled a program for {phase} in {seconds:.0f} s", file=sys.stderr, flush=True)
        return self._done[id(traced)][1]


def plan(case: Case, overrides: list[str], layers: int | None) -> PlannedJob:
    with tempfile.TemporaryDirectory() as folder:
        shape = case.shape | ({"num_hidden_layers": layers} if layers else {})
        Path(folder, "config.json").write_text(json.dumps(shape))
        settings = [f"{key}={json.dumps(value)}" for key, value in (case.settings or {}).items()]
        config = load_config(case.config, [f"model.path={json.dumps(folder)}", *settings, *overrides])
        mesh = h100_mesh(**dict(zip(AXES, mesh_shape(config.mesh, case.cards), strict=True)))
        return PlannedJob.of(
            config, case.prompt_tokens, mesh, Device(int(MEMORY_FRACTION * case.card_bytes), is_cpu=False)
        )


def step_figures(name: str, job: PlannedJob, compiler: Compiler, top: int, steps: int | None) -> dict[str, Any]:
    assert job.plan.engine
    workload = WORKLOADS[name].with_layers(len(job.policy.model.spec.layers))
    staleness = job.config.rollout.max_staleness
    steps = steps or (4 * (1 + staleness) if staleness else 1)
    rollouts = [draw_completions(workload, seed) for seed in range(steps)]
    lengths = [rollout.lengths for rollout in rollouts]
    calls = rehearse(job.plan.engine, lengths, workload.prompt_tokens, staleness)
    with as_on_gpu():
        phases = count_step(job, rollouts, calls, compiler)
    for phase, kernels in phases.items() if top else ():
        print(f"\n{name}, {phase}\n{report(kernels, top)}", file=sys.stderr)
    costs = {phase: total(kernels) for phase, kernels in phases.items()}
    estimate = sum(cost.seconds for cost in costs.values())
    floor = floor_seconds(workload, [step.tolist() for step in lengths], RATES)
    return {
        "steps": steps,
        "estimate_s": round(estimate, 3),
        "floor_s": round(floor, 3),
        "ratio": round(estimate / floor, 2),
        "phases_s": {phase: round(cost.seconds, 3) for phase, cost in costs.items()},
        "launches_s": round(LAUNCH_SECONDS * sum(cost.kernels for cost in costs.values()), 3),
        "decode_sizes": [
            [bucket.slots, bucket.pages * job.plan.engine.page_size] for bucket in job.plan.engine.buckets
        ],
        "packs": [[shape.packs, shape.tokens] for shape in job.plan.update.shapes],
    }


def memory_figures(job: PlannedJob, compiler: Compiler) -> dict[str, Any]:
    by_phase = peaks(job, compiler)
    return {
        "peak_gib": round(max(peak.compiled for peak in by_phase.values()) / GIB, 2),
        "plan_gib": round(job.plan.peak / GIB, 2),
        "phases_gib": {
            phase: {"peak": round(peak.compiled / GIB, 2), "plan": round(peak.planned / GIB, 2)}
            for phase, peak in by_phase.items()
        },
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="by default, all")
    parser.add_argument("--set", action="append", default=[], metavar="section.key=value", help="for jaxrl's config")
    parser.add_argument("--layers", type=int, help="fewer compile faster, but are planned at other sizes")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="shows each phase's N costliest kernels")
    parser.add_argument("--steps", type=int, help="to average over; by default 1, or four rounds of carry-over")
    arguments = parser.parse_args()
    # tokamax warns that it finds no card's compute capability.
    logging.disable(logging.WARNING)
    for name in arguments.cases or CASES:
        with as_on_gpu():
            job = plan(CASES[name], arguments.set, arguments.layers)
        compiler = Compiler(name)
        line: dict[str, Any] = {"model": name}
        if name in WORKLOADS:
            line = {"workload": name} | step_figures(name, job, compiler, arguments.top, arguments.steps)
        with as_on_gpu():
            line |= {"cards": job.mesh.size} | memory_figures(job, compiler)
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    main()

"""Runs one workload through jaxrl's trainer and through TRL's, in turn, and prints how they compare."""

import argparse
import dataclasses
import itertools
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.floor import floor_seconds, measure_rates
from benchmarks.processes import in_own_process, in_peer_process
from benchmarks.sides import Timing, run_jaxrl, run_trl
from benchmarks.workloads import WORKLOADS, write_inputs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="for jaxrl's config")
    parser.add_argument("--steps", type=int, default=4, help="in each run; the first is not counted (default: 4)")
    parser.add_argument("--rounds", type=int, default=2, help="runs of each trainer, in turn (default: 2)")
    parser.add_argument("--prompts", type=int, help="in place of the workload's number")
    parser.add_argument("--trl", default="generate", choices=["generate", "continuous", "both", "none"])
    parser.add_argument("--trl-dtype", choices=["float32", "bfloat16"], help="by default both on a CPU")
    parser.add_argument("--trl-micro-batch", type=int, default=8, metavar="ROWS")
    arguments = parser.parse_intermixed_args()
    if arguments.steps < 2 or arguments.rounds < 1:
        parser.error("--steps must be at least 2, and --rounds at least 1")
    if any("max_staleness" in override for override in arguments.overrides):
        parser.error("a median step would flatter carry-over; use python -m benchmarks.carry_over")
    workload = WORKLOADS[arguments.workload]
    workload = dataclasses.replace(workload, prompts=arguments.prompts or workload.prompts)
    engines = {"both": ["generate", "continuous"], "none": []}.get(arguments.trl, [arguments.trl])
    dtypes = [arguments.trl_dtype] if arguments.trl_dtype else sorted({workload.dtype, "bfloat16"})

    ours: list[Timing] = []
    peers: dict[str, list[Timing]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        job = workload, Path(scratch), arguments.steps
        in_own_process(write_inputs, workload, Path(scratch), workload.prompts * arguments.steps)
        for _ in range(arguments.rounds):
            ours.append(in_own_process(run_jaxrl, *job, arguments.overrides))
            print(_summary(ours[-1:]), file=sys.stderr)  # In case the peer is cut short.
            for engine, dtype in itertools.product(engines, dtypes):
                timing = in_peer_process(run_trl, *job, engine, dtype, arguments.trl_micro_batch)
                peers.setdefault(timing.name, []).append(timing)
    rates = in_own_process(measure_rates, ours[0].dtype)

    print(
        f"\n{arguments.workload} with {workload.prompts} prompts, on {rates.device}; medians of steps after the first"
    )
    for timings in (ours, *peers.values()):
        print(_summary(timings))
    step = _median(ours, "step_seconds")
    if peers:
        fastest = min(peers.values(), key=lambda timings: _median(timings, "step_seconds"))
        ratio = _median(fastest, "step_seconds") / step
        print(f"jaxrl is {ratio:.2f} times as fast as the fastest of these, {fastest[0].name}")
    if workload.image_side:  # The floor knows nothing of a tower.
        return
    floor = floor_seconds(workload, ours[0].lengths[1:], rates)
    print(
        f"floor {floor:.2f} s, at {rates.flops / 1e9:,.0f} GFLOP/s and {rates.bytes_per_second / 1e9:,.0f} GB/s; "
        f"jaxrl takes {step / floor:.2f} times that"
    )


def _median(timings: Sequence[Timing], field: str) -> float:
    return statistics.median(value for timing in timings for value in getattr(timing, field)[1:])


def _summary(timings: Sequence[Timing]) -> str:
    step = _median(timings, "step_seconds")
    sampling = _median(timings, "sampling_seconds")
    tokens = statistics.mean(sum(lengths) for timing in timings for lengths in timing.lengths[1:])
    steps = [seconds for timing in timings for seconds in timing.step_seconds[1:]]
    return (
        f"{timings[0].name}: step {step:.2f} s ({min(steps):.2f} to {max(steps):.2f}), sampling {sampling:.2f} s, "
        f"reference and update {step - sampling:.2f} s, {tokens:,.0f} new tokens, {tokens / step:,.0f} tokens/s, "
        f"peak {max(timing.peak_bytes for timing in timings) / 2**30:.2f} GiB, "
        f"first step done after {' and '.join(f'{timing.to_first_step:.0f} s' for timing in timings)}"
    )


if __name__ == "__main__":
    main()

"""Trains on one workload with and without `rollout.max_staleness`, in turn, and prints the tokens a second of each.

Steps differ too much under carry-over for a median, and the first does the work of several. So whole runs are timed,
each after one that compiled its programs.
"""

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.processes import in_own_process
from benchmarks.sides import Timing, run_jaxrl
from benchmarks.workloads import WORKLOADS, Workload, write_inputs


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.carry_over", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="for both runs")
    parser.add_argument("--max-staleness", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--steps", type=int, default=9, help="in each timed run (default: 9)")
    parser.add_argument("--rounds", type=int, default=1, help="timed runs of each, in turn (default: 1)")
    arguments = parser.parse_intermixed_args()
    workload = WORKLOADS[arguments.workload]
    rates: dict[int, list[float]] = {0: [], arguments.max_staleness: []}
    with tempfile.TemporaryDirectory() as scratch:
        in_own_process(write_inputs, workload, Path(scratch), workload.prompts * arguments.steps)
        for staleness in [*rates] * arguments.rounds:
            overrides = [*arguments.overrides, f"rollout.max_staleness={staleness}"]
            timing = in_own_process(warm_run, workload, Path(scratch), arguments.steps, overrides)
            seconds = sum(timing.step_seconds)
            rates[staleness].append(sum(map(sum, timing.lengths)) / seconds)
            sampling = statistics.mean(timing.sampling_seconds)
            print(
                f"{timing.name}, max_staleness {staleness}: {rates[staleness][-1]:,.1f} tokens/s; a mean step takes "
                f"{seconds / arguments.steps:.2f} s, of which sampling {sampling:.2f} s",
                flush=True,
            )
    plain, carried = map(statistics.mean, rates.values())
    print(f"With carry-over, {carried / plain:.2f} times the tokens a second")


def warm_run(workload: Workload, folder: Path, steps: int, overrides: Sequence[str]) -> Timing:
    run_jaxrl(workload, folder, 3, overrides)
    return run_jaxrl(workload, folder, steps, overrides)


if __name__ == "__main__":
    main()

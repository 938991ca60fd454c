"""Trains SmolLM2-135M on the quick-start task with jaxrl and with TRL, in turn, and compares test scores and times."""

import argparse
import dataclasses
import itertools
import json
import tempfile
from pathlib import Path

from benchmarks.learning.results import Result, plot, summary
from benchmarks.learning.scores import TEST_SCORES
from benchmarks.learning.task import RECIPES
from benchmarks.learning.trainers import native_dtype, train_jaxrl, train_trl
from benchmarks.processes import in_own_process, in_peer_process


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learning", description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--seeds", type=int, default=3, help="runs of each trainer (default: 3)")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="default: the device's own")
    parser.add_argument("--trl-micro-batch", type=int, default=8, metavar="SEQUENCES", help="default: 8")
    parser.add_argument("--output", type=Path, default=Path("runs/learning"), help="for results.jsonl and plot.png")
    arguments = parser.parse_args()
    if arguments.seeds < 1:
        parser.error("--seeds must be at least 1")
    arguments.dtype = arguments.dtype or in_own_process(native_dtype)
    arguments.output.mkdir(parents=True, exist_ok=True)

    results = []
    with (arguments.output / "results.jsonl").open("w") as log:
        for algorithm, seed, trainer in itertools.product(
            arguments.algorithms, range(arguments.seeds), ("jaxrl", "TRL")
        ):
            results.append(run(algorithm, trainer, seed, arguments))
            print(json.dumps(dataclasses.asdict(results[-1])), file=log, flush=True)
    for algorithm in arguments.algorithms:
        print(summary([result for result in results if result.algorithm == algorithm]))
    plot(results, arguments.output / "plot.png")


def run(algorithm: str, trainer: str, seed: int, arguments: argparse.Namespace) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        job = RECIPES[algorithm], seed, arguments.dtype, Path(scratch)
        if trainer == "jaxrl":
            curve = in_own_process(train_jaxrl, *job)
        else:
            curve = in_peer_process(train_trl, *job, arguments.trl_micro_batch)
        score = TEST_SCORES[algorithm](Path(scratch) / "hf")
    return Result(algorithm, trainer, seed, score, curve)


if __name__ == "__main__":
    main()

"""Score a model or a run on data.eval. Gives greedy accuracy and, with evaluation.samples, pass@k and mean@k."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("evaluate", __doc__, "runs/quickstart", "--config quickstart", "--config job.yaml MODEL")
    cli.add_config_arguments(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="for the answers and results; by default in run.dir/evaluate"
    )
    return parser


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.evaluation.evaluator import evaluate_saved_model
    from jaxrl.memgen.evaluation import evaluate_saved_memory
    from jaxrl.memgen.saved import SavedMemory
    from jaxrl.sharding.distributed import joined
    from jaxrl.training.evaluation_config import evaluation_config

    config = evaluation_config(arguments.config, arguments.overrides)
    with joined(config.hosts, deterministic=bool(config.run.deterministic)):
        if memory := SavedMemory.find(config.model.path):
            evaluate_saved_memory(config, memory, arguments.output)
        else:
            evaluate_saved_model(config, arguments.output)


if __name__ == "__main__":
    sys.exit(main())

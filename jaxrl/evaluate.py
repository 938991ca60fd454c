"""Score model.path on data.eval: greedy accuracy and, with evaluation.samples, pass@k and mean@k."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate", __doc__, "--config configs/quickstart.yaml model.path=runs/quickstart")
    cli.add_config_arguments(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FOLDER", help="for the answers and results; by default in run.dir/evaluate"
    )
    return cli.run(parser, _command, argv)


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.config.loading import load_config
    from jaxrl.training.evaluation import evaluate_saved_model

    evaluate_saved_model(load_config(arguments.config, arguments.overrides), arguments.output)


if __name__ == "__main__":
    sys.exit(main())

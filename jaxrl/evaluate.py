"""Score the greedy answers of model.path on data.eval."""

import argparse
import sys
from collections.abc import Sequence

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate", __doc__, "--config configs/quickstart.yaml model.path=runs/quickstart")
    cli.add_config_arguments(parser)
    return cli.run(parser, _command, argv)


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.config.loading import load_config
    from jaxrl.training.evaluation import evaluate_saved_model

    config = load_config(arguments.config, arguments.overrides)
    evaluate_saved_model(config).show(config.model.path, config.data.answer_column)


if __name__ == "__main__":
    sys.exit(main())

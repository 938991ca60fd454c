"""Convert a model between Hugging Face, Orbax and FastDeploy form. No bit of its weights changes."""

import argparse
import sys
from collections.abc import Sequence

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("convert", __doc__, "runs/quickstart/checkpoints/60 my-model --to hf")
    parser.add_argument("source", metavar="SRC", help="a Hub id, a model folder, a run folder or a checkpoint")
    parser.add_argument("destination", metavar="DST", help="a new or empty folder")
    parser.add_argument("--to", choices=["orbax", "hf", "fastdeploy"], required=True, help="the form to write")
    return parser


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.reporting.console import say
    from jaxrl.weights.buckets import as_path
    from jaxrl.weights.folders import require_vacant
    from jaxrl.weights.reading import leaves_of
    from jaxrl.weights.saved_model import SavedModel
    from jaxrl.weights.staging import staged
    from jaxrl.weights.writing import write_model

    destination = as_path(arguments.destination)
    require_vacant(destination)
    model = SavedModel.open(arguments.source)
    leaves = leaves_of(model)
    with staged(destination) as folder:
        write_model(folder, model, leaves, arguments.to)
    say(f"Wrote {destination}")


if __name__ == "__main__":
    sys.exit(main())

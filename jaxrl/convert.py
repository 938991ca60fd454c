"""Convert a model between Hugging Face, Orbax and FastDeploy form. No bit of its weights changes."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxrl import cli

if TYPE_CHECKING:
    from jaxrl.weights.saved_model import SavedModel


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("convert", __doc__, "runs/quickstart/checkpoints/60 my-model --to hf")
    parser.add_argument("source", metavar="SRC", help="a Hub id, a model folder, a run folder or a checkpoint")
    parser.add_argument("destination", metavar="DST", help="a new or empty folder")
    parser.add_argument("--to", choices=["orbax", "hf", "fastdeploy"], required=True, help="the form to write")
    return parser


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.reporting.console import print_message
    from jaxrl.weights.atomic import staged
    from jaxrl.weights.buckets import as_path
    from jaxrl.weights.folders import is_checkpoint, require_vacant
    from jaxrl.weights.loader import lazy_params
    from jaxrl.weights.saved_model import SavedModel
    from jaxrl.weights.writing import ROUNDING, write_model, write_stop_ids

    destination = as_path(arguments.destination)
    require_vacant(destination)
    model = SavedModel.open(arguments.source)
    params = lazy_params(model)
    with staged(destination) as folder:
        write_model(folder, model, params, arguments.to)
        if is_checkpoint(model.folder):
            write_stop_ids(folder, model, _trained_stop_ids(model))
    print_message(f"Wrote {destination}")
    if is_checkpoint(model.folder) and arguments.to == "hf":
        print_message(f"It is float32. In vLLM, serve it with --dtype float32. {ROUNDING}")


def _trained_stop_ids(checkpoint: "SavedModel") -> frozenset[int]:
    """Returns the ids that ended a completion in the checkpoint's run, which that run's own export also has."""
    from jaxrl.checkpoint.state import read_config
    from jaxrl.data.encoder import PromptEncoder

    model_stop_ids = PromptEncoder(checkpoint, chat_template=False).stop_ids
    run_stop_ids = read_config(checkpoint.folder).rollout.stop_ids
    return model_stop_ids | set(run_stop_ids)


if __name__ == "__main__":
    sys.exit(main())

"""Convert a model between Hugging Face and Orbax form. No bit of its weights changes."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("convert", __doc__, "runs/quickstart/checkpoints/60 my-model --to hf")
    parser.add_argument("source", metavar="SRC", help="a Hub id, a model folder, a run folder or a checkpoint")
    parser.add_argument("destination", metavar="DST", type=Path, help="a new or empty folder")
    parser.add_argument("--to", choices=["orbax", "hf"], required=True)
    return cli.run(parser, _command, argv)


def _command(arguments: argparse.Namespace) -> None:
    import jax

    from jaxrl.reporting.console import say
    from jaxrl.sharding.mesh import MeshConfig, make_mesh
    from jaxrl.weights.folders import require_vacant, staged
    from jaxrl.weights.saved_model import SavedModel

    destination = arguments.destination.expanduser()
    require_vacant(destination)
    model = SavedModel.open(arguments.source)
    # Nothing is computed, so the model need not fit an accelerator.
    params = model.read(make_mesh(MeshConfig(), jax.devices("cpu")[:1]))
    with staged(destination) as folder:
        model.write(folder, params, arguments.to)
    say(f"Wrote {destination}")


if __name__ == "__main__":
    sys.exit(main())

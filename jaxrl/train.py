"""Train a model with reinforcement learning. The same command again resumes from the last checkpoint."""

import argparse
import sys
from collections.abc import Sequence

from jaxrl import cli


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser(
        "train",
        __doc__,
        "--config quickstart run.steps=10",
        'model.path=Qwen/Qwen3-0.6B data.train=train.jsonl "rewards=[my_rewards.py:score]" run.dir=runs/mine',
        "model.path=Qwen/Qwen3-8B --dry-run --devices 8 --device-gib 80",
    )
    cli.add_config_arguments(parser)
    parser.add_argument("--dry-run", action="store_true", help="check the job; show its data and its memory plan")
    parser.add_argument("--devices", type=int, metavar="N", help="with --dry-run: plan for this many devices")
    parser.add_argument("--device-gib", type=float, metavar="GIB", help="with --dry-run: plan for cards of this size")
    return parser


def _command(arguments: argparse.Namespace) -> None:
    from jaxrl.api import run_training
    from jaxrl.config.loading import load_config
    from jaxrl.errors import ConfigError
    from jaxrl.memgen.run import plan_stages
    from jaxrl.training.dry_run import dry_run

    config = load_config(arguments.config, arguments.overrides)
    hardware = [value for value in (arguments.devices, arguments.device_gib) if value is not None]
    if hardware and not (arguments.dry_run and all(0 < value < 1e6 for value in hardware)):
        raise ConfigError("--devices and --device-gib go with --dry-run, and take a number above 0.")
    if arguments.dry_run:
        show_plan = plan_stages if config.memory.is_on else dry_run
        show_plan(config, arguments.devices, arguments.device_gib)
    else:
        run_training(config)


if __name__ == "__main__":
    sys.exit(main())

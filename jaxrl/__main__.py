"""Reinforcement-learning post-training for Hugging Face models, in JAX."""

import argparse
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from jaxrl import __version__, cli
from jaxrl.display import printable
from jaxrl.errors import suggest

COMMANDS = ("train", "evaluate", "generate", "serve", "convert", "report")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `jaxrl COMMAND ...` by calling `main` in the module of that name."""
    arguments = sys.argv[1:] if argv is None else argv
    command, *rest = arguments or ["--help"]
    if command not in COMMANDS:
        parser = make_parser()
        parser.parse_known_args([command])
        parser.error(f"{printable(command)} is not a command. {suggest(command, COMMANDS)}")
    # `python -m` finds a user's `package.module:function` in the current folder, so the installed command has to.
    current_folder = str(Path.cwd())
    if current_folder not in sys.path:
        sys.path.append(current_folder)
    return importlib.import_module(f"jaxrl.{command}").main(rest)


def make_parser() -> argparse.ArgumentParser:
    summaries = {name: str(importlib.import_module(f"jaxrl.{name}").__doc__).split(". ")[0] for name in COMMANDS}
    listing = "".join(f"\n  {name:<10}{summary.rstrip('.')}" for name, summary in summaries.items())
    parser = cli.make_parser(
        "",
        f"{__doc__}\n\ncommands, each with a --help of its own:{listing}",
        "train --config quickstart",
        'generate runs/quickstart "Name the topic: book me a flight to Oslo"',
    )
    parser.usage = "%(prog)s [-h] [--version] COMMAND ..."
    parser.add_argument("--version", action="version", version=f"jaxrl {__version__}")
    return parser


if __name__ == "__main__":
    sys.exit(main())

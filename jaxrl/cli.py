"""What the command lines share."""

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from jaxrl.errors import JaxrlError, Stopped
from jaxrl.reporting.console import printable


def make_parser(command: str, description: str | None, example: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m jaxrl.{command}",
        description=description,
        epilog=f"example:\n  python -m jaxrl.{command} {example}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML config")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="overrides; values are YAML")


class _Stderr(logging.Handler):
    """Looks `sys.stderr` up each time, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


@contextlib.contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    """A program that calls a command's `main` gets its own logging back afterwards."""
    logger = logging.getLogger("jaxrl")
    before = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [_Stderr()], False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def run(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs a command and returns its exit status. What the user got wrong is a sentence, not a traceback."""
    arguments = parser.parse_intermixed_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model can write characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        with _warnings_on_stderr():
            command(arguments)
    except JaxrlError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        print("Interrupted.", file=sys.stderr)
        return 128 + (stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT)
    return 0

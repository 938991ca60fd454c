"""What the command lines share."""

import argparse
import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence

from jaxrl.display import printable
from jaxrl.errors import JaxrlError, Stopped


def make_parser(command: str, description: str | None, *examples: str) -> argparse.ArgumentParser:
    called = _as_called(command)
    return argparse.ArgumentParser(
        prog=called,
        description=description,
        epilog=f"example{'s' * (len(examples) > 1)}:" + "".join(f"\n  {called} {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # A script that shortened a flag would break as soon as a similar one was added.
        allow_abbrev=False,
    )


def _as_called(command: str) -> str:
    """Returns `jaxrl train`, `python -m jaxrl train` or `python -m jaxrl.train`."""
    started = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", None)
    if started == f"jaxrl.{command}":
        return f"python -m {started}"
    return f"{'python -m ' * (started == 'jaxrl.__main__')}jaxrl {command}".strip()


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a shipped config's name, such as quickstart")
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
    logger.handlers = [_Stderr()]
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = before


def run(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs a command and returns its exit status. What the user got wrong is a sentence, not a traceback."""
    arguments, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        hint = ". A config key takes no dashes: write section.key=value." if "overrides" in arguments else ""
        parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{hint}")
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
    except BrokenPipeError:
        if not _has_lost_its_reader():
            raise
        return 128 + signal.SIGPIPE
    return 0


def _has_lost_its_reader() -> bool:
    """As after `| head`, or a Ctrl-C that also ended `| tee`. Python's own last flush is then sent nowhere."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

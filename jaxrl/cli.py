"""Parses arguments and reports errors and warnings for every command."""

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
    program = _program_name(command)
    heading = "examples:" if len(examples) > 1 else "example:"
    return argparse.ArgumentParser(
        prog=program,
        description=description,
        epilog=heading + "".join(f"\n  {program} {example}" for example in examples),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        # A script that shortened a flag would break as soon as a similar one was added.
        allow_abbrev=False,
    )


def _program_name(command: str) -> str:
    """Returns the command as it was typed: `jaxrl train`, `python -m jaxrl train` or `python -m jaxrl.train`."""
    main_spec = getattr(sys.modules["__main__"], "__spec__", None)
    main_module = getattr(main_spec, "name", None)
    if main_module == f"jaxrl.{command}":
        return f"python -m {main_module}"
    program = "python -m jaxrl" if main_module == "jaxrl.__main__" else "jaxrl"
    return f"{program} {command}".strip()


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file, or a shipped config's name, such as quickstart")
    parser.add_argument("overrides", nargs="*", metavar="section.key=value", help="overrides; values are YAML")


class _StderrHandler(logging.Handler):
    """Prints warnings. It looks `sys.stderr` up each time, since the progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"warning: {printable(record.getMessage())}", file=sys.stderr)


@contextlib.contextmanager
def _warnings_on_stderr() -> Iterator[None]:
    """Prints jaxrl's warnings to stderr, then restores the logging of a program that called a command's `main`."""
    logger = logging.getLogger("jaxrl")
    previous = logger.handlers, logger.propagate
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers, logger.propagate = previous


def run(
    parser: argparse.ArgumentParser, command: Callable[[argparse.Namespace], None], argv: Sequence[str] | None
) -> int:
    """Runs a command and returns its exit status. A user's mistake is printed as a sentence, not a traceback."""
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
        if not _is_stdout_closed():
            raise
        return 128 + signal.SIGPIPE
    return 0


def _is_stdout_closed() -> bool:
    """Returns whether stdout's reader has gone, as after `| head` or a Ctrl-C that also ended `| tee`.

    If so, stdout is pointed at the null device, so that Python's flush on exit does not fail too.
    """
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

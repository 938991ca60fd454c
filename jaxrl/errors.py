"""Defines the errors that a user can cause. Each message says where the fault is and how to fix it."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class JaxrlError(Exception):
    """A fault in what the user gave jaxrl. Command lines print it without a traceback."""

    is_on_all_hosts = False


class ConfigError(JaxrlError):
    """A setting is unknown, out of range or cannot apply."""


class DataError(JaxrlError):
    """A data file or one of its rows cannot be used."""


class ModelError(JaxrlError):
    """A model cannot be found, read or run."""


class RewardError(JaxrlError):
    """A reward cannot be loaded, raised, or returned something that is no score."""


class EpisodeError(JaxrlError):
    """An environment or a tool cannot be loaded, or an environment raised or returned something that it may not."""


class FolderError(JaxrlError):
    """A folder cannot be written, or holds something that must not be overwritten."""


class FormatError(FolderError):
    """A folder was written by a later jaxrl. It is not damaged, and nothing may be done about it."""


class UnavailableError(FolderError):
    """The system refuses to read a checkpoint. That is no sign of damage."""


class HostError(JaxrlError):
    """The hosts of a job cannot reach each other, or differ in what they were given."""


class TrainingError(JaxrlError):
    """A run has stopped learning in a way that it cannot recover from."""

    is_on_all_hosts = True


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM during a run. As for Ctrl-C anywhere, `except Exception` does not catch it."""

    def __init__(self, signal_number: int, *, is_on_all_hosts: bool = False):
        super().__init__()
        self.signal_number = signal_number
        self.is_on_all_hosts = is_on_all_hosts


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns a sentence that offers the nearest of the `known` names, or else lists them."""
    known = list(known)
    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    return f"Did you mean {prefix}{nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


@contextlib.contextmanager
def error_prefix(key: str, kind: type[JaxrlError] = ModelError) -> Iterator[None]:
    """Prefixes a config key to errors of this `kind`, for code that does not know which key it works for."""
    try:
        yield
    except kind as error:
        raise type(error)(f"{key}: {error}") from error

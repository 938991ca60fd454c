"""Hosts a run's endpoint on loopback, with a URL for each episode."""

import contextlib
import os
import resource
import secrets
import urllib.request
import weakref
from collections.abc import Iterator

from jaxrl.data.encoder import PromptEncoder
from jaxrl.serving.app import make_episode_app
from jaxrl.serving.backend import Backend
from jaxrl.serving.server import serve_in_thread

_LOOPBACK = "127.0.0.1"


class EpisodeServer:
    """Serves on a free port for as long as it is referred to."""

    def __init__(self, encoder: PromptEncoder, model_name: str):
        _bypass_proxies()
        _allow_many_connections()
        self._episodes: dict[str, Backend] = {}
        serving = contextlib.ExitStack()
        self._url = serving.enter_context(serve_in_thread(make_episode_app(self._episodes.get, encoder, model_name)))
        weakref.finalize(self, serving.close)

    @contextlib.contextmanager
    def serving(self, episode: Backend) -> Iterator[str]:
        """Gives the episode a base URL that cannot be guessed, and takes it away afterwards."""
        secret = secrets.token_urlsafe(24)
        self._episodes[secret] = episode
        try:
            yield f"{self._url}/episodes/{secret}/v1"
        finally:
            del self._episodes[secret]


def _bypass_proxies() -> None:
    """Keeps an agent's own clients, and its child processes, from sending their calls to the machine's proxy."""
    proxies = urllib.request.getproxies_environment()
    exempt = proxies.get("no", "")
    if proxies.keys() & {"http", "all"} and exempt != "*" and _LOOPBACK not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{_LOOPBACK}".lstrip(",")


def _allow_many_connections() -> None:
    """Raises the limit on open files, often 1024, since each episode holds both ends of a connection."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))

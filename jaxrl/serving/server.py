"""Runs an app with uvicorn, in a thread of its own."""

import asyncio
import contextlib
import errno
import os
import socket
import threading
from collections.abc import Iterator

import uvicorn
from starlette.types import ASGIApp

from jaxrl.errors import ConfigError

_BACKLOG = 4096
# A client that reuses a connection just as the server closes it gets an error, so the client should close first.
_KEEP_ALIVE_SECONDS = 600


def listen(host: str = "127.0.0.1", port: int = 0) -> socket.socket:
    """Opens a port; with 0, any that is free. Clients that connect wait until an app is served on it."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise ConfigError(f"Cannot listen on {host}, port {port}: {reason}. Check --host and --port.") from None
    # Connections inherit this. Without it, a body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


@contextlib.contextmanager
def serve_in_thread(app: ASGIApp, listener: socket.socket | None = None) -> Iterator[str]:
    """Serves `app`, by default on a free port of loopback, and yields its URL, such as `http://127.0.0.1:8000`.

    Leaving closes every connection, which gives up the requests in progress.
    """
    # There is no access log, since a path may hold an episode's secret.
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    config.load()
    server = uvicorn.Server(config)
    with listener or listen() as listener:
        host, port = listener.getsockname()[:2]
        thread = threading.Thread(target=asyncio.run, args=[_serve(server, listener)], name="jaxrl-http", daemon=True)
        thread.start()
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            server.should_exit = True
            thread.join()


async def _serve(server: uvicorn.Server, listener: socket.socket) -> None:
    serving = asyncio.create_task(server.serve([listener]))
    while not serving.done():
        await asyncio.wait([serving], timeout=0.1)
        if server.should_exit:  # uvicorn would wait for the longest completion.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
    serving.result()

"""Serve a model over HTTP, with OpenAI's API."""

import argparse
import os
import re
import socket
import sys
import threading
from collections.abc import Sequence

from jaxrl import cli
from jaxrl.errors import ConfigError
from jaxrl.user_code import require_package

API_KEY_VARIABLE = "JAXRL_API_KEY"


def main(argv: Sequence[str] | None = None) -> int:
    return cli.run(make_parser(), _command, argv)


def make_parser() -> argparse.ArgumentParser:
    parser = cli.make_parser("serve", __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct", "runs/quickstart --port 8001")
    parser.add_argument("model", metavar="MODEL", help="a Hub id, a model folder, a run folder or a checkpoint")
    parser.add_argument("--host", default="127.0.0.1", metavar="H", help="default: 127.0.0.1; others need an API key")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes any free one")
    parser.add_argument("--api-key", metavar="KEY", help=f"what clients have to send; default: ${API_KEY_VARIABLE}")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto", help="the compute type")
    parser.add_argument("--served-model-name", metavar="NAME", help="what clients call the model; default: MODEL")
    parser.add_argument(
        "--max-model-len",
        type=int,
        metavar="N",
        help="tokens in a prompt and its reply; default: the model's own, up to 32768",
    )
    parser.add_argument(
        "--max-num-seqs",
        type=int,
        metavar="N",
        help="completions decoded at once; default: up to 64 on a CPU, else 256",
    )
    return parser


def _command(arguments: argparse.Namespace) -> None:
    for module in ("starlette", "uvicorn"):
        require_package(module, "serve", "jaxrl serve")
    api_key = os.environ.get(API_KEY_VARIABLE) if arguments.api_key is None else arguments.api_key
    _check_flags(arguments, api_key)

    from jaxrl.serving.server import listen
    from jaxrl.sharding.signals import SIGNALS

    with listen(arguments.host, arguments.port) as listener, SIGNALS.listening():
        _serve(arguments, api_key, listener)


def _check_flags(arguments: argparse.Namespace, api_key: str | None) -> None:
    from jaxrl.serving.access import is_loopback

    if api_key is None and not is_loopback(arguments.host):
        raise ConfigError(
            f"--host {arguments.host} is open to other machines, so it needs an API key. "
            f"Set {API_KEY_VARIABLE}, or pass --api-key."
        )
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key):
        raise ConfigError("The API key should be printable ASCII without spaces, and not empty.")
    if not 0 <= arguments.port < 2**16:
        raise ConfigError(f"--port is {arguments.port}; it should be from 0 to 65535.")
    if arguments.max_model_len is not None and arguments.max_model_len < 2:
        raise ConfigError(f"--max-model-len is {arguments.max_model_len}; it should be at least 2.")
    if arguments.max_num_seqs is not None and arguments.max_num_seqs < 1:
        raise ConfigError(f"--max-num-seqs is {arguments.max_num_seqs}; it should be at least 1.")


def _serve(arguments: argparse.Namespace, api_key: str | None, listener: socket.socket) -> None:
    from jaxrl.memgen.saved import SavedMemory
    from jaxrl.reporting.console import print_compiling, print_message
    from jaxrl.serving.app import make_app
    from jaxrl.serving.loading import load_engine
    from jaxrl.serving.server import serve_in_thread
    from jaxrl.sharding.compilation import on_long_wait

    if SavedMemory.find(arguments.model):
        raise ConfigError(f"{arguments.model} is a latent memory, which cannot be served. Use jaxrl generate.")
    with on_long_wait(print_compiling):
        engine, encoder = load_engine(
            arguments.model, dtype=arguments.dtype, max_model_len=arguments.max_model_len, slots=arguments.max_num_seqs
        )
    name = arguments.served_model_name or arguments.model
    with engine, serve_in_thread(make_app(engine, encoder, name, api_key=api_key), listener) as url:
        print_message(f"Serving {name} at {url}/v1 with a context of {engine.max_model_len:,} tokens. Ctrl-C stops it.")
        threading.Event().wait()


if __name__ == "__main__":
    sys.exit(main())

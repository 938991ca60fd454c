"""Builds the ASGI app: reads each request, finds its backend, and hands both to the route."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from jaxrl.data.encoder import PromptEncoder
from jaxrl.serving.access import AccessMiddleware
from jaxrl.serving.backend import Backend, RequestError
from jaxrl.serving.bodies import ChatBody, CompletionBody, GenerateBody, RequestBody, TokenizeBody
from jaxrl.serving.chat import chat_completions
from jaxrl.serving.completions import completions
from jaxrl.serving.replies import Reply
from jaxrl.serving.responses import ReplyResponse, error_response, json_response
from jaxrl.serving.served_model import ServedModel
from jaxrl.serving.token_routes import generate, tokenize

MAX_BODY_BYTES = 8 * 2**20
MAX_BODY_BYTES_WITH_IMAGES = 32 * 2**20
_MAX_OBJECTS = 2**14
# A smaller body is parsed sooner than a thread could be given it.
_SMALL_BODY_BYTES = 2**14
_Handler = Callable[[ServedModel, Backend, Any], Awaitable[Reply]]
_POST_ROUTES: dict[str, tuple[type[RequestBody], _Handler]] = {
    "/v1/chat/completions": (ChatBody, chat_completions),
    "/v1/completions": (CompletionBody, completions),
    "/tokenize": (TokenizeBody, tokenize),
    "/inference/v1/generate": (GenerateBody, generate),
}


def make_app(backend: Backend, encoder: PromptEncoder, model_name: str, *, api_key: str | None = None) -> Starlette:
    """Returns the app that serves one backend."""
    return _app(ServedModel(model_name, encoder, is_lenient=False), lambda request: backend, "", api_key)


def make_episode_app(
    find_backend: Callable[[str], Backend | None], encoder: PromptEncoder, model_name: str
) -> Starlette:
    """Returns an app with the same routes under `/episodes/SECRET`, each on the backend `find_backend(SECRET)`.

    An agent is written without knowing the run, so any model name is accepted, and `max_tokens` is lowered to fit.
    """

    def backend_of(request: Request) -> Backend:
        backend = find_backend(request.path_params["secret"])
        if backend is None:
            raise RequestError("No episode has this URL. It may have ended.", status=404, code="episode_not_found")
        return backend

    return _app(ServedModel(model_name, encoder, is_lenient=True), backend_of, "/episodes/{secret}", None)


def _app(model: ServedModel, backend_of: Callable[[Request], Backend], prefix: str, api_key: str | None) -> Starlette:
    started = int(time.time())
    max_bytes = MAX_BODY_BYTES_WITH_IMAGES if model.encoder.is_multimodal else MAX_BODY_BYTES

    async def health(request: Request) -> Response:
        return json_response({"status": "ok"})

    async def models(request: Request) -> Response:
        card = {"id": model.name, "object": "model", "created": started, "owned_by": "jaxrl"}
        return json_response({"object": "list", "data": [card | {"max_model_len": backend_of(request).max_model_len}]})

    def post_route(path: str) -> Route:
        body_class, handler = _POST_ROUTES[path]

        async def endpoint(request: Request) -> Response:
            backend = backend_of(request)
            content = await _read_body(request, max_bytes)
            # Parsing holds Python's lock, and so every other request, for as long as there are objects to make.
            if content.count(b"{") + content.count(b"[") > _MAX_OBJECTS + backend.max_model_len:
                raise RequestError("The body has more objects and lists than a prompt could need.")
            is_small = len(content) < _SMALL_BODY_BYTES
            body = body_class.parse(content) if is_small else await asyncio.to_thread(body_class.parse, content)
            model.check_name(body.model)
            return ReplyResponse(lambda: handler(model, backend, body))

        return Route(prefix + path, endpoint, methods=["POST"])

    app = Starlette(
        routes=[Route("/health", health), Route(f"{prefix}/v1/models", models), *map(post_route, _POST_ROUTES)],
        middleware=[Middleware(AccessMiddleware, api_key=api_key)],
        exception_handlers={RequestError: _on_error, HTTPException: _on_error, Exception: _on_error},
    )
    app.router.redirect_slashes = False
    return app


async def _read_body(request: Request, max_bytes: int) -> bytes:
    # A web page can post a form or plain text anywhere, but JSON only where the server invites it to.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise RequestError("Send the body with the header Content-Type: application/json.", status=415)
    too_large = RequestError(f"The body is larger than {max_bytes // 2**20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    content = bytearray()
    try:
        async for part in request.stream():
            content += part
            if len(content) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise RequestError("The body ended early.") from None
    return bytes(content)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        routes = ", ".join(["GET /v1/models", *(f"POST {path}" for path in _POST_ROUTES)])
        error = RequestError(f"{error.detail}. The routes are {routes}.", status=error.status_code)
    return error_response(error)

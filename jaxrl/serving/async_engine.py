"""Runs the engine on a thread of its own, for requests that come from an event loop."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import threading
from collections.abc import AsyncGenerator
from typing import Self

import numpy as np
from jax.sharding import Mesh

from jaxrl.data.turns import TurnLimits
from jaxrl.data.vision.media_tokens import MultimodalIds
from jaxrl.models.trainable import Params
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.engine import Engine
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.requests import Episode, Request
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import serving_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.serving.backend import GenerationChunk, GenerationRequest, RequestError
from jaxrl.sharding.devices import Device
from jaxrl.sharding.rules import bytes_per_device

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Listener:
    """The client's side of a request."""

    loop: asyncio.AbstractEventLoop
    chunks: asyncio.Queue[GenerationChunk | RequestError] = dataclasses.field(default_factory=asyncio.Queue)
    tokens_sent: int = 0

    def send(self, item: GenerationChunk | RequestError) -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self.loop.call_soon_threadsafe(self.chunks.put_nowait, item)


class AsyncEngine:
    """A `Backend` that batches continuously. It works while it is entered as a context.

    Args:
        slots: How many completions are decoded at once; by default 64 on a CPU and 256 on an accelerator.
        max_queue: How many more may wait.
    """

    def __init__(
        self,
        inference_model: InferenceModel,
        params: Params,
        mesh: Mesh,
        stops: StopCriteria,
        *,
        max_model_len: int,
        slots: int | None = None,
        max_queue: int = 1024,
    ):
        self.max_model_len = max_model_len
        sizes = serving_sizes(inference_model, max_model_len, slots, mesh, Device.local(), bytes_per_device(params))
        self.engine = Engine(DecodeStep(inference_model, SamplingParams()), params, mesh, stops, sizes)
        self._vocab_size = inference_model.model.spec.vocab_size
        self._max_requests = sizes.shards * sizes.slots + max_queue
        self._listeners: dict[Request, _Listener] = {}
        self._changed = threading.Condition()
        self._is_open = False
        self._thread = threading.Thread(target=self._run, name="jaxrl-engine")

    def __enter__(self) -> Self:
        self._is_open = True
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()
        self._thread.join()

    @property
    def open_requests(self) -> int:
        """How many requests run or wait."""
        return len(self._listeners)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        submitted = self._for_engine(request)
        listener = _Listener(asyncio.get_running_loop())
        with self._changed:
            if not self._is_open:
                raise _shutting_down()
            if self.open_requests >= self._max_requests:
                raise RequestError("The queue is full. Try again shortly.", status=429, code="queue_full")
            self._listeners[submitted] = listener
            self.engine.submit(submitted)
            self._changed.notify()
        try:
            while True:
                chunk = await listener.chunks.get()
                if isinstance(chunk, RequestError):
                    raise chunk
                yield chunk
                if chunk.finish_reason:
                    return
        finally:
            submitted.is_aborted = True
            with self._changed:
                self._listeners.pop(submitted, None)

    def _for_engine(self, request: GenerationRequest) -> Request:
        prompt = request.prompt_ids
        room = self.max_model_len - len(prompt)
        if not prompt or min(prompt) < 0 or max(prompt) >= self._vocab_size:
            raise RequestError(f"The prompt should have token ids from 0 to {self._vocab_size - 1}.", param="prompt")
        if (request.max_new_tokens or 1) > room:
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, which leaves no room for {request.max_new_tokens or 1} more "
                f"within the model's maximum context length of {self.max_model_len} tokens.",
                code="context_length_exceeded",
            )
        width = self.engine.sizes.prompt_width
        if isinstance(prompt, MultimodalIds) and prompt.is_visual[min(width, len(prompt) - 1) :].any():
            raise RequestError(f"Images have to end within the prompt's first {width} tokens, and before its last.")
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        sampling = request.sampling_over(SamplingParams())
        return Request(
            prompt,
            [Episode()],
            key=np.array(divmod(seed, 2**32), np.uint32),
            # Both are held in 32 bits, and mean no more beyond these bounds.
            sampling=dataclasses.replace(
                sampling,
                top_k=min(sampling.top_k, self._vocab_size),
                min_new_tokens=min(sampling.min_new_tokens, room),
            ),
            limits=TurnLimits(
                request.max_new_tokens or room, request.stop_ids, request.stop_strings, request.ignore_eos
            ),
            top_log_probs=request.top_log_probs,
            cache_salt=request.cache_salt,
        )

    def _run(self) -> None:
        while self._wait_for_work():
            try:
                self.engine.step()
                for request in self.engine.results():
                    self._report(request)
            except Exception as error:
                logger.exception("The engine failed, and starts afresh: %s", error)
                self._fail_all(RequestError("The engine failed. The server's log says why.", status=500))
        self._fail_all(_shutting_down())

    def _wait_for_work(self) -> bool:
        """Returns False once the engine is to stop."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_open and self.engine.is_idle))
            return self._is_open

    def _report(self, request: Request) -> None:
        listener = self._listeners.get(request)
        if listener is None or request.is_aborted:
            return
        (episode,) = request.episodes
        turn = episode.partial or episode.turns[0]
        new = slice(listener.tokens_sent, None)
        listener.tokens_sent = len(turn.ids)
        chunk = GenerationChunk(turn.ids[new], turn.log_probs[new], turn.choices[new], None, request.cached_tokens)
        if episode.is_over:
            chunk = dataclasses.replace(chunk, finish_reason="length" if turn.is_cut else "stop")
        listener.send(chunk)

    def _fail_all(self, error: RequestError) -> None:
        with self._changed:
            self.engine.suspend()
            for listener in self._listeners.values():
                listener.send(error)


def _shutting_down() -> RequestError:
    return RequestError("The server is shutting down.", status=503)

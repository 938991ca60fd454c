"""Samples all the choices of one request at once, and decodes each as it grows."""

import asyncio
import contextlib
import dataclasses
import math
from collections.abc import AsyncGenerator, Collection, Sequence
from typing import Any

from jaxrl.serving.backend import Backend, GenerationChunk, GenerationRequest
from jaxrl.serving.detokenizer import Detokenizer, ReplyDetokenizer, StopStringFilter, TokenSpeller

# JSON has no infinity. This is what OpenAI reports for a token that cannot occur.
_LOWEST_LOG_PROB = -9999.0


async def generate_all(
    backend: Backend, requests: Sequence[GenerationRequest]
) -> AsyncGenerator[tuple[int, GenerationChunk], None]:
    """Yields each chunk with the index of its request. Closing it, or an error in one request, gives all up."""
    arrivals: asyncio.Queue[tuple[int, GenerationChunk] | asyncio.Task[None]] = asyncio.Queue()

    async def forward(index: int, request: GenerationRequest) -> None:
        async with contextlib.aclosing(backend.generate(request)) as chunks:
            async for chunk in chunks:
                arrivals.put_nowait((index, chunk))

    tasks = [asyncio.create_task(forward(index, request)) for index, request in enumerate(requests)]
    for task in tasks:
        task.add_done_callback(arrivals.put_nowait)
    try:
        running = len(tasks)
        while running:
            arrival = await arrivals.get()
            if isinstance(arrival, asyncio.Task):
                arrival.result()
                running -= 1
            else:
                yield arrival
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def generate_whole(backend: Backend, requests: Sequence[GenerationRequest]) -> list[GenerationChunk]:
    """Returns each request's completion as one chunk."""
    parts: list[list[GenerationChunk]] = [[] for _ in requests]
    async with contextlib.aclosing(generate_all(backend, requests)) as chunks:
        async for index, chunk in chunks:
            parts[index].append(chunk)
    return list(map(_joined, parts))


def _joined(chunks: Sequence[GenerationChunk]) -> GenerationChunk:
    return GenerationChunk(
        token_ids=[id_ for chunk in chunks for id_ in chunk.token_ids],
        log_probs=[log_prob for chunk in chunks for log_prob in chunk.log_probs],
        top_log_probs=[top for chunk in chunks for top in chunk.top_log_probs],
        finish_reason=chunks[-1].finish_reason,
        cached_tokens=max(chunk.cached_tokens for chunk in chunks),
        prompt_ids=chunks[0].prompt_ids,
    )


@dataclasses.dataclass
class ChoiceText:
    """Decodes the chunks of one choice, without the token or the string that stops it."""

    detokenizer: Detokenizer | ReplyDetokenizer
    stop_strings: StopStringFilter
    stop_ids: Collection[int]
    _length: int = 0

    def add(self, chunk: GenerationChunk) -> tuple[str, list[int]]:
        """Returns the text that can be sent now, and where in the choice's text each of the chunk's tokens starts."""
        pieces = []
        offsets = []
        for id_ in chunk.token_ids:
            text = "" if id_ in self.stop_ids else self.detokenizer.add(id_)
            offsets.append(self._length)
            self._length += len(text)
            pieces.append(self.stop_strings.add(text))
        if chunk.finish_reason:
            rest = self.detokenizer.flush()
            pieces.append(self.stop_strings.finish(rest, has_stopped=chunk.finish_reason == "stop"))
        return "".join(pieces), offsets


class TokenUsage:
    """Counts a request's tokens. A prompt counts once, however many choices it has."""

    def __init__(self, requests: Sequence[GenerationRequest], choices_per_prompt: int):
        self._choices_per_prompt = choices_per_prompt
        self._prompt_tokens = [len(request.prompt_ids) for request in requests]
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}

    def add(self, index: int, chunk: GenerationChunk) -> None:
        self._completion_tokens += len(chunk.token_ids)
        if chunk.prompt_ids:
            self._prompt_tokens[index] = len(chunk.prompt_ids)
        if index % self._choices_per_prompt == 0:
            self._cached_tokens[index] = max(chunk.cached_tokens, self._cached_tokens.get(index, 0))

    def as_json(self) -> dict[str, Any]:
        prompt_tokens = sum(self._prompt_tokens[:: self._choices_per_prompt])
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }


def finite(log_prob: float) -> float:
    return max(log_prob, _LOWEST_LOG_PROB) if math.isfinite(log_prob) else _LOWEST_LOG_PROB


def alternatives(chunk: GenerationChunk) -> list[dict[int, float]]:
    """Returns the likeliest ids at each token. A backend need list nothing where none were asked for."""
    return chunk.top_log_probs or [{} for _ in chunk.token_ids]


def chat_log_probs(chunk: GenerationChunk, speller: TokenSpeller, *, by_id: bool) -> dict[str, Any]:
    """Returns a chunk's log-probs in the form of a chat completion."""

    def entry(id_: int, log_prob: float) -> dict[str, Any]:
        spelling = list(speller.bytes_of(id_))
        return {"token": speller.name(id_, by_id=by_id), "logprob": finite(log_prob), "bytes": spelling}

    tokens = zip(chunk.token_ids, chunk.log_probs, alternatives(chunk), strict=True)
    content = [
        entry(id_, log_prob) | {"top_logprobs": [entry(*alternative) for alternative in top.items()]}
        for id_, log_prob, top in tokens
    ]
    return {"content": content}

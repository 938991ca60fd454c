"""Builds the reply of an OpenAI route, whole or as a stream of events, from the route's own form of a choice."""

import asyncio
import contextlib
import dataclasses
import time
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from jaxrl.serving.backend import Backend, GenerationChunk, GenerationRequest
from jaxrl.serving.bodies import OpenAIOptions
from jaxrl.serving.choices import TokenUsage, generate_all, generate_whole

Json = dict[str, Any]
Reply = Json | AsyncGenerator[Json, None]
ChoiceWriter = Callable[[GenerationChunk], Json]
# A longer one is decoded off the event loop.
_SHORT_COMPLETION = 256


@dataclasses.dataclass(frozen=True)
class ReplyBuilder:
    backend: Backend
    options: OpenAIOptions
    requests: Sequence[GenerationRequest]
    writers: Sequence[ChoiceWriter]
    """For each request, what turns its chunks into entries of `choices`."""

    async def build(self, header: Json, first_only: Json) -> Reply:
        """Returns the reply. `header` goes into every event of a stream, and `first_only` into the first."""
        if self.options.stream:
            return self._events(header, first_only)
        chunks: dict[int, GenerationChunk] = {}

        def write_choice(index: int, chunk: GenerationChunk) -> Json:
            chunks[index] = chunk
            return self._choice(index, chunk)

        reply = await whole_reply(self.backend, self.requests, self.options.n, write_choice)
        return header | reply | _as_sampled(first_only, chunks[0])

    async def _events(self, header: Json, first_only: Json) -> AsyncGenerator[Json, None]:
        usage = TokenUsage(self.requests, self.options.n)
        async with contextlib.aclosing(generate_all(self.backend, self.requests)) as chunks:
            async for index, chunk in chunks:
                usage.add(index, chunk)
                yield header | {"choices": [self._choice(index, chunk)]} | _as_sampled(first_only, chunk)
                first_only = {}
        if self.options.stream_options.include_usage:
            yield header | {"choices": [], "usage": usage.as_json()}

    def _choice(self, index: int, chunk: GenerationChunk) -> Json:
        ids = {"token_ids": chunk.token_ids} if self.options.return_token_ids else {}
        return {"index": index} | self.writers[index](chunk) | ids


async def whole_reply(
    backend: Backend,
    requests: Sequence[GenerationRequest],
    choices_per_prompt: int,
    write_choice: Callable[[int, GenerationChunk], Json],
) -> Json:
    """Returns `choices` and `usage`, once every completion has ended."""
    completions = await generate_whole(backend, requests)
    usage = TokenUsage(requests, choices_per_prompt)
    choices = []
    for index, completion in enumerate(completions):
        usage.add(index, completion)
        if len(completion.token_ids) > _SHORT_COMPLETION:
            choices.append(await asyncio.to_thread(write_choice, index, completion))
        else:
            choices.append(write_choice(index, completion))
    return {"choices": choices, "usage": usage.as_json()}


def _as_sampled(fields: Json, chunk: GenerationChunk) -> Json:
    """Returns the fields with the prompt's ids as the backend read them."""
    has_other_ids = "prompt_token_ids" in fields and chunk.prompt_ids
    return fields | {"prompt_token_ids": chunk.prompt_ids} if has_other_ids else fields


def reply_header(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

"""Builds the reply of an OpenAI route, whole or as a stream of events, from the route's own form of a choice."""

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
        usage = TokenUsage(self.requests, self.options.n)
        choices = []
        for index, chunk in enumerate(await generate_whole(self.backend, self.requests)):
            usage.add(index, chunk)
            choices.append(self._choice(index, chunk))
        return header | {"choices": choices, "usage": usage.as_json()} | first_only

    async def _events(self, header: Json, first_only: Json) -> AsyncGenerator[Json, None]:
        usage = TokenUsage(self.requests, self.options.n)
        async with contextlib.aclosing(generate_all(self.backend, self.requests)) as chunks:
            async for index, chunk in chunks:
                usage.add(index, chunk)
                yield header | {"choices": [self._choice(index, chunk)]} | first_only
                first_only = {}
        if self.options.stream_options.include_usage:
            yield header | {"choices": [], "usage": usage.as_json()}

    def _choice(self, index: int, chunk: GenerationChunk) -> Json:
        ids = {"token_ids": chunk.token_ids} if self.options.return_token_ids else {}
        return {"index": index} | self.writers[index](chunk) | ids


def reply_header(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}

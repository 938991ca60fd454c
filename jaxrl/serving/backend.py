"""Defines what the HTTP endpoint asks of whatever samples for it: an engine of its own, or an episode of a run."""

import dataclasses
from collections.abc import AsyncGenerator, Sequence
from typing import Literal, NamedTuple, Protocol

from jaxrl.data.rows import Messages
from jaxrl.errors import JaxrlError
from jaxrl.rollout.sampling import MAX_TOP_LOG_PROBS as MAX_TOP_LOG_PROBS
from jaxrl.rollout.sampling import SamplingParams


class RequestError(JaxrlError):
    """A request cannot be served as it is. Its client gets the message, with this HTTP status."""

    def __init__(self, message: str, *, param: str | None = None, status: int = 400, code: str | None = None):
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class RenderedChat(NamedTuple):
    """A request's messages, and the text that the chat template made of them."""

    messages: Messages
    text: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """One completion, as any of the endpoint's routes asks for it."""

    prompt_ids: Sequence[int]
    chat: RenderedChat | None = None
    """What `prompt_ids` were made from, if the client sent messages."""
    sampling: dict[str, float] = dataclasses.field(default_factory=dict)
    """The fields of `SamplingParams` that the client set."""
    seed: int | None = None
    max_new_tokens: int | None = None
    """None goes on for as long as the backend allows."""
    stop_ids: tuple[int, ...] = ()
    """Ids that end it, beside the model's own."""
    stop_strings: tuple[str, ...] = ()
    ignore_eos: bool = False
    top_log_probs: int = 0
    cache_salt: str = ""

    def sampling_over(self, defaults: SamplingParams) -> SamplingParams:
        return dataclasses.replace(defaults, **self.sampling)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class GenerationChunk:
    """The tokens of a completion since the last chunk, with any that ends a stop string or is a stop."""

    token_ids: list[int]
    log_probs: list[float]
    """At the request's temperature, before any filter or penalty."""
    top_log_probs: list[dict[int, float]]
    """For each token, the likeliest ids in order, as many as were asked for."""
    finish_reason: Literal["stop", "length"] | None
    """Set in the last chunk."""
    cached_tokens: int = 0
    """How many of the prompt's tokens did not have to be computed."""
    prompt_ids: Sequence[int] | None = None
    """The ids that it was sampled after, if the backend tokenised the request's `chat` in its own way."""


class Backend(Protocol):
    max_model_len: int
    """The most tokens in a prompt and its completion together."""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        """Yields a completion in chunks. Closing or cancelling the generator gives the request up.

        Raises:
            RequestError: Before the first chunk, if the request cannot apply here or the queue is full.
        """

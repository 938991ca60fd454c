"""Holds what every route needs to know of the model, and turns a client's options into a backend's requests."""

import asyncio
import dataclasses
import reprlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from jaxrl.data.encoder import PromptEncoder
from jaxrl.serving.backend import Backend, GenerationRequest, RequestError
from jaxrl.serving.bodies import MAX_CHOICES, SamplingOptions
from jaxrl.serving.choices import ChoiceText
from jaxrl.serving.detokenizer import Detokenizer, ReplyDetokenizer, StopStringFilter, TokenSpeller
from jaxrl.serving.prompts import RequestEncoder
from jaxrl.serving.tool_format import ToolFormat

_Result = TypeVar("_Result")


class ServedModel:
    """A model's name, tokenizer and chat template, which all backends of an app share."""

    def __init__(self, name: str, encoder: PromptEncoder, *, is_lenient: bool):
        """With `is_lenient`, any name means this model, and a `max_tokens` beyond the context's end is lowered."""
        self.name = name
        self.encoder = encoder
        self._is_lenient = is_lenient
        self.tool_format = ToolFormat(encoder)
        self.speller = TokenSpeller(encoder)
        # Images have threads of their own: they bound the memory for pixels, and keep no text waiting.
        self._image_threads = ThreadPoolExecutor(2, thread_name_prefix="jaxrl-images")

    def check_name(self, name: str | None) -> None:
        if name not in (None, self.name) and not self._is_lenient:
            message = f"The model {reprlib.repr(name)} does not exist. This server has {self.name!r}."
            raise RequestError(message, param="model", status=404, code="model_not_found")

    def request_encoder(self, backend: Backend) -> RequestEncoder:
        return RequestEncoder(self.encoder, self.tool_format, backend.max_model_len)

    async def in_thread(self, encode: Callable[[], _Result], *, has_images: bool = False) -> _Result:
        """Runs `encode` off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._image_threads if has_images else None, encode)

    def requests(
        self,
        backend: Backend,
        prompts: Sequence[Sequence[int]],
        options: SamplingOptions,
        top: int,
        param: str,
        salt: str,
    ) -> list[GenerationRequest]:
        """Returns `options.n` requests for each prompt, with `top` alternatives a token. `param` names the prompt."""
        if len(prompts) * options.n > MAX_CHOICES:
            raise RequestError(f"n times the number of prompts should be at most {MAX_CHOICES}.", param="n")
        self.request_encoder(backend).check_ids(options.stop_token_ids, "stop_token_ids")
        requests = []
        for prompt in prompts:
            first = GenerationRequest(
                prompt_ids=prompt,
                sampling=self._sampling(options),
                max_new_tokens=self._max_new_tokens(backend, len(prompt), options, param),
                stop_ids=tuple(options.stop_token_ids),
                stop_strings=tuple(options.stop),
                ignore_eos=options.ignore_eos,
                top_log_probs=min(top, self.encoder.vocab_size),
                cache_salt=salt,
            )
            seeds = [None if options.seed is None else options.seed + index for index in range(options.n)]
            requests += [dataclasses.replace(first, seed=seed) for seed in seeds]
        return requests

    def _sampling(self, options: SamplingOptions) -> dict[str, float]:
        sampling = {name: getattr(options, name) for name in ("temperature", "top_p", "min_p", "repetition_penalty")}
        sampling["min_new_tokens"] = options.min_tokens
        if options.top_k is not None:
            sampling["top_k"] = options.top_k if 0 < options.top_k < self.encoder.vocab_size else 0
        return {name: value for name, value in sampling.items() if value is not None}

    def _max_new_tokens(self, backend: Backend, prompt_length: int, options: SamplingOptions, param: str) -> int | None:
        too_long = self.request_encoder(backend).too_long
        room = backend.max_model_len - prompt_length
        if self._is_lenient:  # An episode refuses a long prompt by itself, and takes note of it.
            room = max(room, 1)
        if room < 1:
            raise too_long(f"the prompt has {prompt_length}, which leaves none for a reply", param)
        most = options.max_tokens or room
        if most > room and "max_tokens" in options.model_fields_set and not self._is_lenient:
            raise too_long(f"the prompt has {prompt_length} and max_tokens asks for {most} more", "max_tokens")
        most = min(most, room)
        if (options.min_tokens or 0) > most:
            raise RequestError(f"min_tokens is above the {most} tokens that the reply may have.", param="min_tokens")
        return options.max_tokens and most

    def choice_text(self, options: SamplingOptions, follows: Sequence[int] = ()) -> ChoiceText:
        return self._choice_text(options, Detokenizer(self.encoder, self._hidden_ids(options), follows))

    def reply_text(self, options: SamplingOptions, *, is_thinking: bool) -> ChoiceText:
        detokenizer = ReplyDetokenizer(self.encoder, self._hidden_ids(options), is_thinking=is_thinking)
        return self._choice_text(options, detokenizer)

    def _hidden_ids(self, options: SamplingOptions) -> Collection[int]:
        return self.encoder.replies.hidden_ids if options.skip_special_tokens else ()

    def _choice_text(self, options: SamplingOptions, detokenizer: Detokenizer | ReplyDetokenizer) -> ChoiceText:
        stop_ids = set(options.stop_token_ids).union(() if options.ignore_eos else self.encoder.stop_ids)
        stop_strings = StopStringFilter(options.stop, keep_stop=options.include_stop_str_in_output)
        return ChoiceText(detokenizer, stop_strings, stop_ids)

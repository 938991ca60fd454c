"""Answers `/v1/completions`."""

from collections.abc import Sequence

from jaxrl.serving.backend import Backend, GenerationChunk
from jaxrl.serving.bodies import CompletionBody
from jaxrl.serving.choices import alternatives, finite
from jaxrl.serving.prompts import RequestEncoder
from jaxrl.serving.replies import Json, Reply, ReplyBuilder, reply_header
from jaxrl.serving.served_model import ServedModel


async def completions(model: ServedModel, backend: Backend, body: CompletionBody) -> Reply:
    prompts = await model.in_thread(lambda: _prompts(model.request_encoder(backend), body))
    requests = model.requests(backend, prompts, body, body.logprobs or 0, "prompt", body.cache_salt)
    writers = [CompletionChoice(model, body, request.prompt_ids).write for request in requests]
    header = reply_header("cmpl", "text_completion", model.name)
    return await ReplyBuilder(backend, body, requests, writers).build(header, {})


def _prompts(encoder: RequestEncoder, body: CompletionBody) -> list[list[int]]:
    prompts = []
    for prompt in body.prompt:
        if isinstance(prompt, str):
            prompts.append(encoder.text(prompt, "prompt", add_special_tokens=body.add_special_tokens))
        else:
            encoder.check_ids(prompt, "prompt")
            prompts.append(prompt)
    return prompts


class CompletionChoice:
    """Writes one choice, for each chunk of a stream or for the whole completion."""

    def __init__(self, model: ServedModel, body: CompletionBody, prompt_ids: Sequence[int]):
        self._body = body
        self._speller = model.speller
        self._text = model.choice_text(body, follows=prompt_ids)
        self._first_only: Json = {"prompt_token_ids": prompt_ids} if body.return_token_ids else {}

    def write(self, chunk: GenerationChunk) -> Json:
        text, offsets = self._text.add(chunk)
        log_probs = None if self._body.logprobs is None else self._log_probs(chunk, offsets)
        choice = {"text": text, "logprobs": log_probs, "finish_reason": chunk.finish_reason} | self._first_only
        self._first_only = {}
        return choice

    def _log_probs(self, chunk: GenerationChunk, offsets: list[int]) -> Json:
        def name(id_: int) -> str:
            return self._speller.name(id_, by_id=self._body.names_tokens_by_id)

        # As OpenAI has it, the sampled token is always among the alternatives.
        tokens = zip(chunk.token_ids, chunk.log_probs, alternatives(chunk), strict=True)
        tops = [top | {id_: log_prob} for id_, log_prob, top in tokens]
        return {
            "tokens": list(map(name, chunk.token_ids)),
            "token_logprobs": list(map(finite, chunk.log_probs)),
            "top_logprobs": [{name(id_): finite(log_prob) for id_, log_prob in top.items()} for top in tops],
            "text_offset": offsets,
        }

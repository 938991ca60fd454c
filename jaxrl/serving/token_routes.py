"""Answers the two routes of vLLM's that deal in token ids: `/tokenize` and `/inference/v1/generate`."""

import uuid

from jaxrl.serving.backend import Backend, GenerationChunk, RequestError
from jaxrl.serving.bodies import GenerateBody, TokenizeBody
from jaxrl.serving.choices import chat_log_probs
from jaxrl.serving.replies import Json, whole_reply
from jaxrl.serving.served_model import ServedModel

_CHAT_OPTIONS = {"messages", "tools", "chat_template_kwargs", "add_generation_prompt"}


async def tokenize(model: ServedModel, backend: Backend, body: TokenizeBody) -> Json:
    encoder = model.request_encoder(backend)
    text = body.prompt
    if text is not None:
        if given := sorted(body.model_fields_set & _CHAT_OPTIONS):
            raise RequestError(f"{given[0]} cannot apply beside prompt. Leave one out.", param=given[0])
        add_special = body.add_special_tokens or "add_special_tokens" not in body.model_fields_set
        ids = await model.in_thread(lambda: encoder.text(text, "prompt", add_special_tokens=add_special))
    elif body.messages:
        ids = await model.in_thread(lambda: encoder.chat(body).ids, has_images=body.has_images)
    else:
        raise RequestError("The body should have prompt or messages.", param="prompt")
    return {"count": len(ids), "max_model_len": backend.max_model_len, "tokens": ids}


async def generate(model: ServedModel, backend: Backend, body: GenerateBody) -> Json:
    options = body.sampling_params
    requests = model.requests(backend, [body.token_ids], options, options.logprobs or 0, "token_ids", body.cache_salt)
    model.request_encoder(backend).check_ids(body.token_ids, "token_ids")

    def write_choice(index: int, completion: GenerationChunk) -> Json:
        log_probs = None if options.logprobs is None else chat_log_probs(completion, model.speller, by_id=True)
        ids = completion.token_ids
        return {"index": index, "token_ids": ids, "logprobs": log_probs, "finish_reason": completion.finish_reason}

    prompt_ids = {"prompt_token_ids": body.token_ids} if body.return_token_ids else {}
    return {"request_id": uuid.uuid4().hex} | await whole_reply(backend, requests, options.n, write_choice) | prompt_ids

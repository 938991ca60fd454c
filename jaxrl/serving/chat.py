"""Answers `/v1/chat/completions`."""

import dataclasses

from jaxrl.serving.backend import Backend, GenerationChunk, RequestError
from jaxrl.serving.bodies import ChatBody
from jaxrl.serving.choices import chat_log_probs
from jaxrl.serving.replies import Json, Reply, ReplyBuilder, reply_header
from jaxrl.serving.reply_parser import MessageDelta, ReplyParser
from jaxrl.serving.served_model import ServedModel


async def chat_completions(model: ServedModel, backend: Backend, body: ChatBody) -> Reply:
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs: true.", param="top_logprobs")
    if body.max_completion_tokens:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise RequestError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        body = body.model_copy(update={"max_tokens": body.max_completion_tokens})
    prompt = await model.in_thread(lambda: model.request_encoder(backend).chat(body), has_images=body.has_images)
    requests = model.requests(backend, [prompt.ids], body, body.top_logprobs, "messages", body.cache_salt)
    requests = [dataclasses.replace(request, chat=prompt.chat) for request in requests]
    writers = [ChatChoice(model, body, is_thinking=prompt.is_thinking).write for _ in requests]
    header = reply_header("chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion", model.name)
    prompt_ids = {"prompt_token_ids": prompt.ids} if body.return_token_ids else {}
    return await ReplyBuilder(backend, body, requests, writers).build(header, prompt_ids)


class ChatChoice:
    """Writes one choice: a `delta` for each chunk of a stream, or else a `message` for the whole completion."""

    def __init__(self, model: ServedModel, body: ChatBody, *, is_thinking: bool):
        tools = body.tools if body.tool_choice == "auto" else []
        self._body = body
        self._speller = model.speller
        self._text = model.reply_text(body, is_thinking=is_thinking)
        # Any other template would drop a thought that came back as reasoning, so there it stays in the content.
        may_think = model.encoder.knows_thinking
        self._parser = ReplyParser(model.tool_format, tools, may_think=may_think, is_thinking=is_thinking)
        self._has_begun = False

    def write(self, chunk: GenerationChunk) -> Json:
        body = self._body
        text, _ = self._text.add(chunk)
        delta = self._parser.add(text, is_last=chunk.finish_reason is not None)
        if not body.parallel_tool_calls:
            del delta.tool_calls[1:]
        choice = {"delta": self._delta(delta)} if body.stream else {"message": _message(delta)}
        log_probs = chat_log_probs(chunk, self._speller, by_id=body.names_tokens_by_id) if body.logprobs else None
        has_called = delta.tool_calls and chunk.finish_reason == "stop"
        return choice | {"logprobs": log_probs, "finish_reason": "tool_calls" if has_called else chunk.finish_reason}

    def _delta(self, delta: MessageDelta) -> Json:
        fields: Json = {} if self._has_begun else {"role": "assistant", "content": ""}
        self._has_begun = True
        if delta.content:
            fields["content"] = delta.content
        if delta.tool_calls:
            fields["tool_calls"] = [{"index": index} | call for index, call in enumerate(delta.tool_calls)]
        return fields | _reasoning(delta)


def _message(delta: MessageDelta) -> Json:
    message: Json = {"role": "assistant", "content": delta.content}
    if delta.tool_calls:
        message |= {"content": delta.content or None, "tool_calls": delta.tool_calls}
    return message | _reasoning(delta)


def _reasoning(delta: MessageDelta) -> Json:
    # vLLM's clients read one name, and DeepSeek's and SGLang's the other.
    return {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning} if delta.reasoning else {}

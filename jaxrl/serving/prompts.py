"""Turns a request's messages, text or ids into a checked prompt. It runs in worker threads."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl.data.encoder import PromptEncoder, TooLongError
from jaxrl.data.rows import Row, text_of
from jaxrl.data.vision.images import UnreadableError
from jaxrl.errors import JaxrlError
from jaxrl.serving.backend import RenderedChat, RequestError
from jaxrl.serving.bodies import ChatMessage, Conversation
from jaxrl.serving.images import ImageReader
from jaxrl.serving.tool_format import ToolFormat, with_tools_as_text

_PLACE = "The request"
# Megabytes of white space take seconds to tokenise, and no real prompt has this many characters to a token.
_CHARACTERS_PER_TOKEN = 32
_SHORT_TEXT = 2**16


@dataclasses.dataclass(frozen=True)
class ChatPrompt:
    ids: list[int]
    chat: RenderedChat
    is_thinking: bool
    """Whether the template has opened a thought for the model."""


@dataclasses.dataclass(frozen=True)
class RequestEncoder:
    encoder: PromptEncoder
    tool_format: ToolFormat
    max_model_len: int

    def chat(self, body: Conversation) -> ChatPrompt:
        if not self.encoder.is_templated:
            raise RequestError(
                "messages need a chat template, and the model has none. Send a prompt.", param="messages"
            )
        encoder = self.encoder
        with self._blaming("messages"):
            row = self._row(body)
            encoder.check(row)
            row, media = encoder.expand_media(row) if body.has_images else (row, [])
            text = encoder.for_row(row).render(row.messages, _PLACE, open_turn=body.add_generation_prompt)
            ids = self.text(text, "messages", add_special_tokens=body.add_special_tokens)
            ids, _ = encoder.expand(ids, media, _PLACE)
        is_thinking = encoder.knows_thinking and encoder.replies.format.opens_thought(text)
        return ChatPrompt(ids, RenderedChat(row.messages, text), is_thinking)

    def text(self, prompt: str, param: str, *, add_special_tokens: bool) -> list[int]:
        if len(prompt) > max(_CHARACTERS_PER_TOKEN * self.max_model_len, _SHORT_TEXT):
            raise self.too_long(f"the prompt has {len(prompt)} characters", param)
        with self._blaming(param):
            ids, _ = self.encoder.within(self.max_model_len).tokenise(prompt, _PLACE, templated=not add_special_tokens)
        return ids

    def check_ids(self, ids: Sequence[int], param: str) -> None:
        last = self.encoder.vocab_size - 1
        if ids and not 0 <= min(ids) <= max(ids) <= last:
            raise RequestError(f"{param} has an id outside the vocabulary, which is 0 to {last}.", param=param)

    def too_long(self, what: str, param: str) -> RequestError:
        # Agents look for the code, or for the words "maximum context length", to know that they should summarise.
        return RequestError(
            f"This model's maximum context length is {self.max_model_len} tokens, but {what}.",
            param=param,
            code="context_length_exceeded",
        )

    def _row(self, body: Conversation) -> Row:
        for name in body.chat_template_kwargs:
            if name == "tools" or not self.encoder.takes_variable(name):
                problem = f"has {reprlib.repr(name)}, which is no option of the model's chat template"
                raise RequestError(f"chat_template_kwargs {problem}. Leave it out.", param="chat_template_kwargs")
        if body.has_images and not self.encoder.is_multimodal:
            raise RequestError("messages has an image, but the model reads only text.", param="messages")
        images = ImageReader()
        messages = [_message(message, f"messages.{index}", images) for index, message in enumerate(body.messages)]
        variables = dict(body.chat_template_kwargs)
        if self.tool_format.is_native and self.encoder.replies.format.is_structured:
            messages = list(map(_with_preamble_as_thought, messages))
        if not self.tool_format.is_native:
            messages = with_tools_as_text(messages, body.tools)
        elif body.tools:
            variables["tools"] = body.tools
        return Row(messages, {}, _PLACE, template_kwargs=variables)

    @contextlib.contextmanager
    def _blaming(self, param: str) -> Iterator[None]:
        """Turns whatever a client's input makes the template, the tokenizer or Pillow raise into its error."""
        try:
            yield
        except RequestError:
            raise
        except TooLongError as error:
            raise self.too_long(f"the prompt has about {error.tokens}", param) from None
        except UnreadableError as error:
            raise RequestError(f"{error.problem}.", param=param) from None
        except JaxrlError as error:
            raise RequestError(str(error), param=param) from None
        except Exception as error:  # noqa: BLE001 (a template is a program, and can raise anything)
            raise RequestError(f"{param} cannot be encoded: {type(error).__name__}: {error}", param=param) from None


def _with_preamble_as_thought(message: dict[str, Any]) -> dict[str, Any]:
    """Moves the text beside a message's calls into its thought.

    Gemma 4's template would end the model's turn with that text and open no other, and gpt-oss's may refuse it.
    """
    if not (message.get("tool_calls") and text_of(message)):
        return message
    thought = "\n\n".join(filter(None, [message.get("reasoning_content"), text_of(message)]))
    return message | {"content": [], "reasoning_content": thought}


def _message(message: ChatMessage, param: str, images: ImageReader) -> dict[str, Any]:
    """Returns a message as chat templates take it, with its images as bytes."""
    if "content" not in message.model_fields_set and message.role != "assistant":
        raise RequestError(f"{param}.content is missing.", param=f"{param}.content")
    parts: list[dict[str, Any]] = []
    for index, part in enumerate(message.content):
        place = f"{param}.content.{index}"
        if part.model_fields_set != {"type", part.type}:
            raise RequestError(f"{place} should have the keys type and {part.type}.", param=place)
        if part.image_url:
            parts.append({"type": "image", "image": images.read(part.image_url.url, f"{place}.image_url.url")})
        else:
            parts.append({"type": "text", "text": part.text})
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [call.model_dump(exclude_none=True) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": parts} | {key: value for key, value in optional.items() if value}

"""Defines and checks the JSON bodies of requests. An option is honoured, has no effect as given, or is refused."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import pydantic
import pydantic_core
from pydantic import Field

from jaxrl.data.tool_calls import name_of
from jaxrl.serving.backend import MAX_TOP_LOG_PROBS, RequestError
from jaxrl.settings import first_problem

MAX_CHOICES = 128
_Item = TypeVar("_Item")
# Stopping at the first bad item keeps a million of them from becoming a million errors.
_List = Annotated[list[_Item], Field(fail_fast=True)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Length = Annotated[int, Field(ge=1, lt=2**31)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_Salt = Annotated[str, Field(max_length=1024)]
# The sampler divides by these settings in float32.
_SMALLEST = 1e-12


class JsonObject(pydantic.BaseModel):
    """The base of every object in a body. A null counts as absent."""

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Options that jaxrl lacks, each with the values that ask for nothing."""
    metadata: ClassVar[frozenset[str]] = frozenset()
    """Keys that have no bearing on the reply, whatever their value."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _keep_options(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        given = {key: value for key, value in raw.items() if value is not None and key not in cls.metadata}
        for key, value in given.items():
            if key not in cls.model_fields and value not in cls.neutral.get(key, ()):
                allowed = f", other than as {json.dumps(cls.neutral[key][0])}" if key in cls.neutral else ""
                context = {"key": key[:100], "allowed": allowed}
                raise pydantic_core.PydanticCustomError("unsupported", "is not supported{allowed}", context)
        return {key: value for key, value in given.items() if key in cls.model_fields}


class RequestBody(JsonObject):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            # This parser also refuses deep nesting, numbers of thousands of digits, and half a surrogate pair.
            raw = pydantic_core.from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise RequestError(f"The body is not valid JSON: {error}.") from None
        if not isinstance(raw, dict):
            raise RequestError("The body should be a JSON object.")
        try:
            return cls.model_validate(raw)
        except pydantic.ValidationError as error:
            raise _request_error(error) from None


def _request_error(error: pydantic.ValidationError) -> RequestError:
    fault = error.errors()[0]
    if fault["type"] == "unsupported":
        key = ".".join(map(str, [*fault["loc"], fault["ctx"]["key"]]))
        return RequestError(f"{key} {fault['msg']}. Leave it out.", param=key, code="unsupported_parameter")
    key, problem = first_problem(error)
    if fault["type"] == "model_type":  # pydantic's own words name a Python class.
        problem = "should be a JSON object"
    return RequestError(f"{key} {problem}.", param=key)


class ImageUrl(JsonObject):
    neutral = {"detail": ("auto", "high")}

    url: str


class ContentPart(JsonObject):
    metadata = frozenset({"cache_control"})

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None


class FunctionCall(JsonObject):
    metadata = frozenset({"parsed_arguments"})

    name: str
    arguments: Any = "{}"


class ToolCall(JsonObject):
    metadata = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


def _as_parts(raw: Any) -> Any:
    return [{"type": "text", "text": raw}] if isinstance(raw, str) else raw


class ChatMessage(JsonObject):
    # Clients send a reply back with all that their library has added to it.
    metadata = frozenset({"annotations", "cache_control", "parsed", "provider_specific_fields"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[_List[ContentPart], Field(max_length=2048), pydantic.BeforeValidator(_as_parts)] = []
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[_List[ToolCall], Field(max_length=2048)] = []
    tool_call_id: str | None = None


def _checked_tool(tool: dict[str, Any]) -> dict[str, Any]:
    if tool.get("type") != "function" or not isinstance(tool.get("function"), dict) or not name_of(tool):
        raise ValueError('it should be such as {"type": "function", "function": {"name": "add", "parameters": {}}}')
    return tool


class Conversation(JsonObject):
    """What a chat template is given."""

    messages: Annotated[_List[ChatMessage], Field(min_length=1, max_length=2048)]
    # A schema stays a plain dict: the template writes its keys in the client's order.
    tools: Annotated[
        _List[Annotated[dict[str, Any], pydantic.AfterValidator(_checked_tool)]], Field(max_length=2048)
    ] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    add_special_tokens: bool = False

    @property
    def has_images(self) -> bool:
        return any(part.type == "image_url" for message in self.messages for part in message.content)


def _as_list(raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw


class SamplingOptions(JsonObject):
    """The options that every route which samples shares."""

    neutral = {
        "presence_penalty": (0,),
        "frequency_penalty": (0,),
        "length_penalty": (1,),
        "logit_bias": ({},),
        "bad_words": ([],),
        "best_of": (1,),
        "use_beam_search": (False,),
        "spaces_between_special_tokens": (True,),
    }

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    max_tokens: _Length | None = None
    min_tokens: _Count | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, ge=_SMALLEST, le=1)
    min_p: float | None = Field(default=None, ge=0, lt=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[_List[_StopString], Field(max_length=32), pydantic.BeforeValidator(_as_list)] = []
    stop_token_ids: Annotated[_List[_Count], Field(max_length=32)] = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    @pydantic.field_validator("temperature")
    @classmethod
    def _check_temperature(cls, temperature: float) -> float:
        if 0 < temperature < _SMALLEST:
            raise ValueError("it is too small to divide by. Use 0 for the likeliest token")
        return temperature


class StreamOptions(JsonObject):
    neutral = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}

    include_usage: bool = False


class OpenAIOptions(SamplingOptions, RequestBody):
    """The options that OpenAI's two routes share."""

    neutral = SamplingOptions.neutral | {"echo": (False,), "priority": (0,), "response_format": ({"type": "text"},)}
    metadata = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key", "request_id"})

    cache_salt: _Salt = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    @property
    def names_tokens_by_id(self) -> bool:
        """Whether log-probs call a token `token_id:N`. Trainers need that, and ask only for `return_token_ids`."""
        return self.return_token_ids if self.return_tokens_as_token_ids is None else self.return_tokens_as_token_ids


class ChatBody(OpenAIOptions, Conversation):
    neutral = OpenAIOptions.neutral | {
        "continue_final_message": (False,),
        "include_reasoning": (True,),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }

    max_completion_tokens: _Length | None = None
    logprobs: bool = False
    top_logprobs: _TopCount = 0
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True


def _as_prompts(raw: Any) -> list[str | list[int]]:
    """Returns the prompts in a text, a list of ids, or a list of either."""
    is_batch = isinstance(raw, list) and raw and isinstance(raw[0], str | list)
    prompts = raw if is_batch else [raw]
    if len(prompts) > MAX_CHOICES:
        raise ValueError(f"it should have at most {MAX_CHOICES} prompts")
    for prompt in prompts:
        is_ids = isinstance(prompt, list) and set(map(type, prompt)) == {int}
        if not (isinstance(prompt, str) or is_ids):
            raise ValueError("it should be a text, a list of token ids, or a list of either")
    return prompts


class CompletionBody(OpenAIOptions):
    neutral = OpenAIOptions.neutral | {"suffix": ("",)}

    prompt: Annotated[list[str | list[int]], pydantic.PlainValidator(_as_prompts)]
    max_tokens: _Length | None = 16
    logprobs: _TopCount | None = None
    add_special_tokens: bool = True


class TokenizeBody(Conversation, RequestBody):
    neutral = {"continue_final_message": (False,), "return_token_strs": (False,)}

    prompt: str | None = None
    messages: Annotated[_List[ChatMessage], Field(max_length=2048)] = []


class GenerateOptions(SamplingOptions):
    # verifiers sends this on later turns. It says where a list of experts should start, and no reply has that list.
    metadata = frozenset({"routed_experts_prompt_start"})

    logprobs: _TopCount | None = None


class GenerateBody(RequestBody):
    neutral = {"stream": (False,), "priority": (0,)}
    metadata = frozenset({"request_id"})

    token_ids: Annotated[_List[int], Field(min_length=1)]
    sampling_params: GenerateOptions = GenerateOptions()
    cache_salt: _Salt = ""
    return_token_ids: bool = False

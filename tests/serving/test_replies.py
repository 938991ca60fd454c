"""Text, thoughts and tool calls reach the official client the same, streamed or not."""

import contextlib
import functools
import json

import httpx2
import hypothesis
import openai
import pytest
from hypothesis import strategies

from jaxrl.serving.app import make_episode_app
from jaxrl.serving.server import serve_in_thread
from tests.envs import chat
from tests.envs.chat import END, GLM, HERMES, LLAMA, PLAIN
from tests.serving.servers import HELLO, NAME, ScriptedBackend, client_of, scripted

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": "2"}}\n</tool_call>'
ADD = ("add", {"a": 1, "b": "2"})
OPENS_THOUGHT = HERMES + "{% if add_generation_prompt and enable_thinking is not false %}<think>\n{% endif %}"


@pytest.fixture(scope="module")
def serve():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *how, **more: stack.enter_context(scripted(chat.encoder_of(*how, **more))))


def parts_of(choice):
    message = choice.message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def answer(served, text, chunk_size=1, **options):
    """Returns the reply's reasoning, content, calls and finish reason, which a stream has to add up to as well."""
    served.backend.say(text, chunk_size)
    whole = served.client.chat.completions.create(model=NAME, messages=HELLO, **options)
    with served.client.chat.completions.stream(model=NAME, messages=HELLO, extra_body=options) as stream:
        *_, last = (event.snapshot for event in stream if event.type == "chunk")
    assert parts_of(last.choices[0]) == parts_of(whole.choices[0])
    return parts_of(whole.choices[0])


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("añ 日本 🙂\u2028 ", None, "añ 日本 🙂\u2028 "),
        pytest.param("é" * 200, None, "é" * 200, id="long"),
        ("a<|user|>", None, "a"),
        ("a<|python_tag|>b", None, "ab"),
        ("one. two", ".", "one"),
        ("say hello", "ell", "say h"),
        ("aaab", "aab", "a"),
        ("a日b日本c", ["日本", "zz"], "a日b"),
        ("ends with ST", "STOP", "ends with ST"),
        ("<think>a</think>b", None, "<think>a</think>b"),
    ],
)
def test_text_ends_before_its_stop_and_has_whole_characters(serve, text, stop, expected):
    assert answer(serve(PLAIN), text + END, stop=stop) == ("", expected, [], "stop")


def test_a_character_that_the_limit_cuts_is_marked(serve):
    assert answer(serve(PLAIN), "a日", max_tokens=3) == ("", "a\ufffd", [], "length")


def test_a_stop_string_can_be_kept(serve):
    options = {"stop": "el", "include_stop_str_in_output": True}
    serve(PLAIN).backend.say("a hello")
    reply = serve(PLAIN).client.completions.create(model=NAME, prompt="a", extra_body=options)
    assert reply.choices[0].text == "a hel"


@pytest.mark.parametrize(
    ("template", "text", "expected"),
    [
        (HERMES, "<think>\nso\n</think>\n\nyes ", ("so", "yes ", [], "stop")),
        (HERMES, " <thin> ", ("", " <thin> ", [], "stop")),
        (HERMES, "<think>never </ closed", ("never </ closed", "", [], "stop")),
        (OPENS_THOUGHT, "so</think>yes", ("so", "yes", [], "stop")),
        (HERMES, f"<think>{CALL}</think>no", (CALL, "no", [], "stop")),
        (HERMES, f"Sure.\n{CALL}\n{CALL}", ("", "Sure.", [ADD, ADD], "tool_calls")),
        (HERMES, "a <tool_call>{oops</tool_call> b", ("", "a <tool_call>{oops</tool_call> b", [], "stop")),
        (HERMES, CALL.replace("1", "NaN"), ("", CALL.replace("1", "NaN"), [], "stop")),
        (HERMES, CALL.replace("2", r"\ud800"), ("", CALL.replace("2", r"\ud800"), [], "stop")),
        (LLAMA, '<|python_tag|>{"name": "add", "parameters": {"a": 1, "b": "2"}}', ("", "", [ADD], "tool_calls")),
        (LLAMA, ' {"answer": 3}', ("", ' {"answer": 3}', [], "stop")),
        (
            GLM,
            "<tool_call>add\n<arg_key>a</arg_key><arg_value>1</arg_value>"
            "<arg_key>b</arg_key><arg_value>2</arg_value></tool_call>",
            ("", "", [ADD], "tool_calls"),
        ),
        (PLAIN, CALL, ("", "", [ADD], "tool_calls")),
    ],
    ids=lambda value: "",
)
def test_thoughts_and_calls_are_set_apart(serve, template, text, expected):
    assert answer(serve(template), text + END, tools=TOOLS) == expected


def test_tool_choice_and_parallel_tool_calls_limit_the_calls(serve):
    assert answer(serve(HERMES), CALL + END, tools=TOOLS, tool_choice="none") == ("", CALL, [], "stop")
    assert answer(serve(HERMES), CALL * 2 + END, tools=TOOLS, parallel_tool_calls=False)[2] == [ADD]


PIECES = ["<think>", "</think>", "</th", "<tool_call>", "<tool", CALL, " ", "\n", "é", "🙂", "a", "ab", "{"]


@hypothesis.settings(max_examples=30)
@hypothesis.given(
    strategies.lists(strategies.sampled_from(PIECES), max_size=8).map("".join),
    strategies.integers(1, 5),
    strategies.sampled_from([HERMES, LLAMA, OPENS_THOUGHT]),
)
def test_any_stream_adds_up_to_the_whole_reply(serve, text, chunk_size, template):
    answer(serve(template), text + END, chunk_size, tools=TOOLS, stop=["aab", "é🙂"])


def test_text_is_streamed_as_it_comes(serve):
    serve(HERMES).backend.say("a <b" + END)
    stream = serve(HERMES).client.chat.completions.create(model=NAME, messages=HELLO, tools=TOOLS, stream=True)
    assert [chunk.choices[0].delta.content for chunk in stream] == ["a", None, None, " <b", None]


def converse(served):
    """Sends a reply with two calls back as the client gave it, with their results."""
    served.backend.say(f"{CALL}\n{CALL}{END}")
    message = served.client.chat.completions.create(model=NAME, messages=HELLO, tools=TOOLS).choices[0].message
    first_prompt = served.backend.last_prompt
    results = [{"role": "tool", "tool_call_id": call.id, "content": "3"} for call in message.tool_calls]
    served.client.chat.completions.create(model=NAME, messages=[*HELLO, message.model_dump(), *results], tools=TOOLS)
    return first_prompt, served.backend.last_prompt


def test_tools_calls_and_results_go_through_the_template(serve):
    first, second = converse(serve(HERMES))
    assert (
        first
        == f"<|im_start|>system\n{json.dumps(TOOLS[0])}{END}\n<|im_start|>user\nhello{END}\n<|im_start|>assistant\n"
    )
    result = f"<|im_start|>user\n<tool_response>3</tool_response>{END}\n"
    assert second == f"{first}{CALL}{CALL}{END}\n{result}{result}<|im_start|>assistant\n"


def test_a_template_without_tools_gets_them_as_text(serve):
    first, second = converse(serve(PLAIN))
    assert json.dumps(TOOLS[0]) in first
    result = "<tool_response>\n3\n</tool_response>"
    assert second == f"{first}{CALL}\n{CALL}{END}\n<|im_start|>user\n{result}\n{result}{END}\n<|im_start|>assistant\n"


def test_template_options_and_earlier_reasoning_reach_the_template(serve):
    served = serve(
        "{% for m in messages %}{{ m.role }}:{{ m.reasoning_content }}:{{ m.content }};{% endfor %}{{ mood }}"
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "reasoning": "so"}, *HELLO]
    options = {"chat_template_kwargs": {"mood": "calm"}}
    served.client.chat.completions.create(model=NAME, messages=messages, extra_body=options)
    assert served.backend.last_prompt == "system::ab;assistant:so:;user::hello;calm"


def test_log_probs_spell_tokens_unless_ids_are_asked_for(serve):
    served = serve(PLAIN)
    served.backend.say("hello é" + END)
    ask = functools.partial(served.client.chat.completions.create, model=NAME, messages=HELLO, logprobs=True)
    entries = ask().choices[0].logprobs.content
    assert [entry.token for entry in entries] == ["hello", " ", r"bytes:\xc3", r"bytes:\xa9", END]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "hello é" + END
    entries = ask(extra_body={"return_token_ids": True}).choices[0].logprobs.content
    assert [entry.token for entry in entries] == [f"token_id:{id_}" for id_ in served.backend.ids]


def test_a_completion_keeps_the_space_that_parts_it_from_its_prompt(serve):
    served = serve(PLAIN, spaces_first=True)
    served.backend.say("hello" + END)
    choice = served.client.completions.create(model=NAME, prompt="say", logprobs=0).choices[0]
    assert choice.text == " hello"
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" ", "hello", END], [0, 1, 6])
    assert served.client.chat.completions.create(model=NAME, messages=HELLO).choices[0].message.content == "hello"


def test_each_episode_has_its_own_url_and_takes_any_model_name():
    encoder = chat.encoder_of()
    backends = {secret: ScriptedBackend(encoder) for secret in ("one", "two")}
    backends["two"].say("second" + END)
    with serve_in_thread(make_episode_app(backends.get, encoder, NAME)) as url:
        options = {"model": "gpt", "messages": HELLO, "max_tokens": 100_000}
        reply = client_of(f"{url}/episodes/two").chat.completions.create(**options)
        assert reply.choices[0].message.content == "second"
        assert backends["two"].requests[0].max_new_tokens == 2048 - reply.usage.prompt_tokens
        reply = httpx2.post(f"{url}/episodes/one/inference/v1/generate", json={"model": "gpt", "token_ids": [1]})
        assert reply.json()["choices"][0]["token_ids"] == chat.ids_of("hello" + END)
        for other in (f"{url}/episodes/three", url):
            with pytest.raises(openai.NotFoundError):
                client_of(other).chat.completions.create(**options)

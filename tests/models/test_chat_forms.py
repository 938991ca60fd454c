"""The stop ids, thoughts and tool calls of families whose chat templates differ from Qwen's."""

import pytest

from jaxrl.data.encoder import PromptEncoder
from jaxrl.serving.reply_parser import ReplyParser
from jaxrl.serving.tool_format import ToolFormat
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.envs import chat
from tests.envs.test_tools import call, repeat

_HERMES_CALL = "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
OLMO = chat.HERMES.replace(_HERMES_CALL, "<function_calls>{{ call.function.name }}()</function_calls>")
SMOLLM3 = '<tool_call>\n{"name": <function-name>, "arguments": {} }\n</tool_call>' + chat.HERMES.replace(
    _HERMES_CALL, ""
)


@pytest.mark.parametrize(
    ("model_type", "template", "stops"),
    [("olmo3", chat.PLAIN, True), ("olmo3", chat.GLM.replace(chat.END, ""), False), ("llama", chat.PLAIN, False)],
)
def test_a_familys_end_of_turn_stops_a_reply_if_the_template_writes_it(model_type, template, stops):
    folder = chat.folder_of(template)
    tiny.edit_json(folder / "config.json", model_type=model_type, architectures=None, eos_token_id=None)
    tiny.edit_json(folder / "tokenizer_config.json", eos_token=chat.OTHER_END)
    encoder = PromptEncoder(SavedModel.open(folder, weights=False), None)
    assert (encoder.special_tokens[chat.END] in encoder.stop_ids) == stops


def test_a_template_that_only_describes_hermes_calls_gets_them_read():
    agent_loop = chat.play(chat.make(SMOLLM3, tools=repeat), call("repeat", word="a", times=2), "Done.")
    assert chat.observed(agent_loop) == ['["a", "a"]']


def test_each_of_olmos_calls_is_read_and_the_text_around_them_is_not():
    calls = ['repeat(word="a)\\nf(\\"", times=1, extra=null)', "repeat(word='b)', times=2,\n extra=[1])"]
    reply = "As in f(1)\ng(2)\n<function_calls>" + "\n".join(calls) + "</function_calls> h(3)\ni(4)"
    agent_loop = chat.play(chat.make(OLMO, tools=repeat), reply, "Done.")
    assert chat.observed(agent_loop) == ['["a)\\nf(\\""]', '["b)", "b)", 1]']
    assert agent_loop.parsed_messages[0]["content"] == "As in f(1)\ng(2)\n h(3)\ni(4)"


def test_mistrals_calls_are_read_although_their_markers_are_special_tokens():
    template = chat.HERMES.replace(_HERMES_CALL, "[TOOL_CALLS]{{ call.function.name }}[ARGS]{}")
    encoder = chat.encoder_of(template, special=("[TOOL_CALLS]", "[ARGS]"))
    reply = 'So:[TOOL_CALLS]repeat[ARGS]{"word": "a", "times": 2}[TOOL_CALLS]repeat[ARGS]{"word"'
    with chat.make(encoder=encoder, tools=repeat).started([chat.ROW], [0]) as (agent_loop,):
        chat.say(agent_loop, reply, encoder=encoder)
    result, error = chat.observed(agent_loop)
    assert result == '["a", "a"]'
    assert error.startswith("Error: a call should be")


def test_the_endpoint_reads_olmos_calls_and_writes_calls_itself_for_a_template_that_leaves_them_out():
    tools = [{"type": "function", "function": {"name": "add"}}]
    parser = ReplyParser(ToolFormat(chat.encoder_of(OLMO)), tools, may_think=False, is_thinking=False)
    delta = parser.add("So: <function_calls>add(a=1)</function_calls>", is_last=True)
    assert delta.content == "So:"
    assert [call["function"] for call in delta.tool_calls] == [{"name": "add", "arguments": '{"a": 1}'}]
    assert not ToolFormat(chat.encoder_of(SMOLLM3)).is_native


@pytest.mark.parametrize(
    "text",
    [
        "",
        'repeat("a", 2)',
        "repeat(word=str(1), times=1)",
        "repeat(times=1, times=2)",
        "repeat(**{})",
        'repeat(word="a',
    ],
)
def test_an_olmo_call_that_is_not_names_and_literals_becomes_an_observation(text):
    agent_loop = chat.play(chat.make(OLMO, tools=repeat), f"<function_calls>{text}</function_calls>", "Done.")
    assert chat.observed(agent_loop)[0].startswith("Error: a call should be name(argument=value")

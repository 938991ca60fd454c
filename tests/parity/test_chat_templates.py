"""Episodes under published chat templates, which TRL ships, against those templates' own renderings."""

import importlib.metadata

import pytest

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.turns import Turn
from jaxrl.errors import ConfigError
from jaxrl.weights.saved_model import SavedModel
from tests.envs.chat import END, ROW, WAIT, encoder_of, ids_of, make, observed, say, scripted

pytestmark = pytest.mark.parity
CALL = '<tool_call>\n{"name":"calculator","arguments":{"expression":"6*7"}}\n</tool_call>'
GLM_CALL = "<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>42</arg_value>\n</tool_call>"
CODER_CALL = "<tool_call>\n<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n</function>\n</tool_call>"
LLAMA_CALL = '{"name":"calculator","parameters":{"expression":"6*7"}}'
THOUGHT = "<think>\nHm.\n</think>\n\n"


def published(name):
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    return encoder_of(file.read_text(encoding="utf-8"), special=("<|eot_id|>", "[TOOL_CALLS]", "[ARGS]"))


@pytest.mark.parametrize(
    ("name", "reply", "end"),
    [
        ("qwen2_5", CALL, END),
        ("qwen3", CALL, END),
        ("qwen3", THOUGHT + CALL, END),
        ("qwen3_thinking_2507", THOUGHT.removeprefix("<think>\n") + CALL, END),
        ("qwen3_vl", CALL, END),
        ("qwen3_coder", CODER_CALL, END),
        ("glm4moe", f"\n{THOUGHT}{GLM_CALL}", "<|observation|>"),
        ("llama3_1", LLAMA_CALL, "<|eot_id|>"),
        ("llama3_2", f"<|python_tag|>{LLAMA_CALL}", "<|eot_id|>"),
        ("olmo3_instruct", '<function_calls>calculator(expression="6*7")</function_calls>', END),
        ("mistral_medium_3_5", '[TOOL_CALLS]calculator[ARGS]{"expression": "6*7"}', END),
    ],
)
def test_calls_are_read_and_the_context_is_extended(name, reply, end):
    encoder = published(name)
    with make(encoder=encoder, tools="calculator").started([ROW], [0]) as (dialogue,):
        context = dialogue.opening
        for _ in range(3):
            seen, context = context + ids_of(reply + end, encoder), say(dialogue, reply, end, encoder)
            assert context[: len(seen)] == seen
            own = encoder.render(ROW.messages + dialogue.messages, name)
            assert own.endswith(end + encoder.decode_raw(context[len(seen) :]))
    assert observed(dialogue) == ["42"] * 3


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "deepseek_r1_distill"])
def test_thinking_is_dropped_before_a_users_turn(name):
    encoder = published(name)
    with scripted("one", "two", encoder=encoder).started([ROW], [0]) as (dialogue,):
        for _ in range(2):
            context = say(dialogue, THOUGHT + "Go.", encoder=encoder)
            assert context == ids_of(encoder.render(ROW.messages + dialogue.messages, name), encoder)
            assert "Hm." not in encoder.decode_raw(context)


def test_smollm3_is_told_its_tools_and_answered_although_its_template_leaves_calls_out():
    encoder = PromptEncoder(SavedModel.open("HuggingFaceTB/SmolLM3-3B", weights=False), None)
    with make(encoder=encoder, tools="calculator").started([ROW], [0]) as (dialogue,):
        seen = dialogue.opening + ids_of(THOUGHT + CALL + END, encoder)
        context = say(dialogue, THOUGHT + CALL, END, encoder)
    assert context[: len(seen)] == seen
    assert encoder.decode_raw(context[len(seen) :]) == f"\n<|im_start|>user\n42{END}\n<|im_start|>assistant\n"


def test_smollm2_plays_but_has_no_tools():
    encoder = PromptEncoder(SavedModel.open("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False), None)
    with scripted("It is 12°C.", "Two\n lines", encoder=encoder).started([ROW], [0]) as (dialogue,):
        for _ in range(2):
            context = dialogue.reply(Turn([], ids_of(f"Go on.{END}", encoder))).result(WAIT)
            assert context == ids_of(encoder.render(ROW.messages + dialogue.messages, "SmolLM2"), encoder)
    with pytest.raises(ConfigError, match="ignores tools"):
        make(encoder=encoder, tools="calculator")

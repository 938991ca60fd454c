"""Episodes under published chat templates, which TRL ships, against those templates' own renderings."""

import dataclasses
import datetime
import functools
import importlib.metadata
import json
import re

import pytest
from transformers.utils import get_json_schema

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.turns import Turn
from jaxrl.envs.calculator import calculator
from jaxrl.envs.config import EnvironmentConfig
from jaxrl.errors import ConfigError, DataError
from jaxrl.rollout.config import RolloutConfig
from jaxrl.serving.agents.factory import AgentFactory
from jaxrl.serving.tool_format import ToolFormat
from jaxrl.weights.saved_model import SavedModel
from tests.envs.chat import (
    END,
    GEMMA_TOKENS,
    HARMONY_TOKENS,
    ROW,
    WAIT,
    Scripted,
    folder_of,
    ids_of,
    make,
    observed,
    say,
    scripted,
)
from tests.models.test_reply_formats import ANALYSIS, FINAL, NEXT, learnt
from tests.models.test_reply_formats import THOUGHT as GEMMA_THOUGHT
from tests.serving import servers, test_agents

pytestmark = pytest.mark.parity
CALL = '<tool_call>\n{"name":"calculator","arguments":{"expression":"6*7"}}\n</tool_call>'
GLM_CALL = "<tool_call>calculator\n<arg_key>expression</arg_key>\n<arg_value>42</arg_value>\n</tool_call>"
CODER_CALL = "<tool_call>\n<function=calculator>\n<parameter=expression>\n6*7\n</parameter>\n</function>\n</tool_call>"
LLAMA_CALL = '{"name":"calculator","parameters":{"expression":"6*7"}}'
THOUGHT = "<think>\nHm.\n</think>\n\n"
_TOKENS = {
    "gemma3": {"special": ("<start_of_turn>", "<end_of_turn>"), "stops": ("<end_of_turn>",)},
    "gemma4": GEMMA_TOKENS,
    "gptoss": HARMONY_TOKENS,
}


@functools.cache
def _saved(name):
    file = importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")
    tokens = _TOKENS.get(name[:6], {"special": ("<|eot_id|>", "[TOOL_CALLS]", "[ARGS]")})
    return SavedModel.open(folder_of(file.read_text(encoding="utf-8"), **tokens), weights=False)


def published(name, **variables):
    return PromptEncoder(_saved(name), None, template_kwargs=variables)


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


CALCULATOR = {"name": "calculator", "arguments": {"expression": "6*7"}}
GEMMA_CALL = '<|tool_call>call:calculator{expression:<|"|>6*7<|"|>}<tool_call|>'
HARMONY_CALL = ' to=functions.calculator<|channel|>commentary json<|message|>{"expression": "6*7"}'
# For each template: the model's thought, its call and what ends that, and its answer and what ends that.
_QWEN = ("Hm.\n</think>\n\n", CODER_CALL, END, "42", END)
_GEMMA = (f"{GEMMA_THOUGHT}Hm.\n<channel|>", GEMMA_CALL, "<|tool_response>", "42", "<turn|>")
REPLIES = {
    "qwen3_5_think": _QWEN,
    "qwen3_6": _QWEN,
    "qwen3_thinking_2507": (
        "Hm.\n</think>\n\n",
        f"<tool_call>\n{json.dumps(CALCULATOR)}\n</tool_call>",
        END,
        "42",
        END,
    ),
    "gemma4": _GEMMA,
    "gemma4_v5": _GEMMA,
    "gptoss": (f"{ANALYSIS}Hm.{NEXT}", HARMONY_CALL, "<|call|>", f"{FINAL}42", "<|return|>"),
}
CALLED = [
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [{"function": CALCULATOR}]},
    {"role": "tool", "name": "calculator", "content": "42"},
]
ANSWERED = {"role": "assistant", "content": "42", "reasoning_content": "Hm."}
TOOLS = [get_json_schema(calculator)]


@pytest.mark.parametrize("name", REPLIES)
def test_an_episode_with_thoughts_and_calls_is_what_the_template_makes_of_its_messages(name):
    thought, call, call_end, answer, answer_end = REPLIES[name]
    encoder = published(name)
    with_tools = encoder.with_tools(TOOLS)
    config = {"name": Scripted, "tools": "calculator", "max_context_tokens": 8192}
    with make(encoder=encoder, **config).started([ROW], [0]) as (dialogue,):
        context = dialogue.opening
        for turns in (1, 2):
            seen = context + ids_of(thought + call + call_end, encoder)
            context = say(dialogue, thought + call, call_end, encoder)
            assert context[: len(seen)] == seen
            assert encoder.decode_raw(context) == with_tools.render(ROW.messages + CALLED * turns, name)
        context = say(dialogue, thought + answer, answer_end, encoder)
    messages = [*ROW.messages, *CALLED * 2, ANSWERED, {"role": "user", "content": "one"}]
    assert context == ids_of(with_tools.render(messages, name), encoder)


@pytest.mark.parametrize("name", REPLIES)
def test_an_agents_calls_come_back_apart_and_keep_their_ids(name):
    thought, call, call_end, answer, answer_end = REPLIES[name]
    encoder = published(name)

    async def agent(client):
        message = await test_agents.ask(client, *ROW.messages, tools=TOOLS)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "42"}
        last = await test_agents.ask(client, *ROW.messages, message, result, tools=TOOLS)
        return (message.reasoning_content, last.reasoning_content, last.content) == ("Hm.", "Hm.", "42")

    config = EnvironmentConfig(agent=agent, max_context_tokens=8192)
    with AgentFactory(config, encoder, {}, RolloutConfig(), "tiny").started([ROW], [0]) as (episode,):
        first = Turn(episode.opening, ids_of(thought + call + call_end, encoder), [])
        context = episode.reply(first).result(WAIT)
        assert context[: len(first.context) + len(first.ids)] == first.context + first.ids
        episode.reply(Turn(context, ids_of(thought + answer + answer_end, encoder), [])).result(WAIT)
    assert episode.score == 1
    assert episode.parsed_messages[0]["tool_calls"][0]["function"] == CALCULATOR
    assert episode.parsed_messages[-1] == ANSWERED


@pytest.mark.parametrize("name", [name for name in REPLIES if name != "gemma4"])
def test_sft_learns_what_the_model_would_have_sampled(name):
    thought, call, call_end, answer, answer_end = REPLIES[name]
    text = learnt(published(name), [*ROW.messages, *CALLED, ANSWERED])
    assert re.findall("⟦(.*?)⟧", text, re.DOTALL) == [thought + call + call_end, thought + answer + answer_end]


@pytest.mark.parametrize("name", ["gemma4_v9", "gemma4_v10", "qwen3_5_nothink", "qwen3_instruct_2507", "gemma3"])
def test_sft_without_thinking_learns_the_answer_after_the_prompt_of_generation(name):
    encoder = published(name)
    end = {"gemma3": "<end_of_turn>", "gemma4": "<turn|>"}.get(name[:6], END)
    text = learnt(encoder, [*ROW.messages, {"role": "assistant", "content": "42"}])
    assert text == f"{encoder.render(ROW.messages, name)}⟦42{end}⟧"


def test_gemma_4_goes_on_from_a_thought_that_a_result_opens_and_names_each_result():
    encoder = published("gemma4_v10", enable_thinking=True)
    calls = GEMMA_CALL + "<|tool_call>call:other{}<tool_call|>"
    with make(encoder=encoder, tools="calculator").started([ROW], [0]) as (dialogue,):
        text = encoder.decode_raw(say(dialogue, calls, "<|tool_response>", encoder))
        say(dialogue, "Hm.<channel|>42", "<turn|>", encoder)
    assert re.findall(r"<\|tool_response>response:(\w+)", text) == ["calculator", "other"]
    assert text.endswith(f"<tool_response|>{GEMMA_THOUGHT}")
    assert dialogue.parsed_messages[-1] == ANSWERED


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss", "qwen3_5_think", "qwen3_6"])
def test_arguments_of_every_type_are_read_as_the_template_writes_them(name):
    arguments = {"a": 'x:{y,"z"}\n', "b": True, "c": [1.5, "é"], "d": {"e": {"f": False}}, "g": "7"}
    types = {"a": "string", "b": "boolean", "c": "array", "d": "object", "g": "string"}
    tool = {"name": "f", "parameters": {"properties": {key: {"type": kind} for key, kind in types.items()}}}
    encoder = published(name)
    message = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
    (sampled,) = re.findall("⟦(.*)⟧", learnt(encoder, [*ROW.messages, message]), re.DOTALL)
    text = encoder.decode([ids_of(sampled, encoder)])[0] if encoder.replies.markers else sampled
    _, (call,) = ToolFormat(encoder).split_calls(text, [{"function": tool}])
    assert json.loads(call["function"]["arguments"]) == arguments


@pytest.mark.parametrize(("name", "end"), [("gemma4_v10", "<tool_response|>"), ("gptoss", NEXT)])
def test_the_endpoint_leaves_the_turn_open_after_a_call_with_text_beside_it(name, end):
    call = {"id": "1", "type": "function", "function": {"name": "calculator", "arguments": "{}"}}
    caller = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [call]}
    messages = [*ROW.messages, caller, {"role": "tool", "tool_call_id": "1", "content": "42"}]
    with servers.scripted(published(name)) as served:
        served.client.chat.completions.create(model=servers.NAME, messages=messages, tools=TOOLS)
    assert "Hm.\n\nWait." in served.backend.last_prompt
    assert served.backend.last_prompt.endswith(end)


def test_gemma_3_is_refused_tools():
    encoder = published("gemma3")
    with pytest.raises(ConfigError, match="ignores tools"):
        make(encoder=encoder, tools="calculator")
    with pytest.raises(DataError, match="has tools, which the model's chat template leaves out"):
        encoder.check(dataclasses.replace(ROW, template_kwargs={"tools": TOOLS}))


def test_templates_print_the_runs_date_and_not_todays():
    smollm3 = SavedModel.open("HuggingFaceTB/SmolLM3-3B", weights=False)
    for model, written in ((_saved("gptoss"), "2024-02-29"), (smollm3, "29 February 2024")):
        assert written in PromptEncoder(model, None, date=datetime.date(2024, 2, 29)).render(ROW.messages, "")

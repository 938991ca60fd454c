"""Functions that the model calls."""

import asyncio
import dataclasses
import json
import threading

import pytest

from jaxrl.envs.calculator import calculator
from jaxrl.errors import ConfigError, EpisodeError
from jaxrl.rewards.reward import TrainerState
from tests.envs import chat
from tests.envs.chat import END, GLM, HERMES, LLAMA, ROW, START, encoder_of, ids_of, make, observed, play, say
from tests.rewards.scoring import make_reward_manager


def repeat(word: str, times: int, extra: list[int] | None = None):
    """Repeats a word.

    Args:
        word: What to repeat.
        times: How often.
        extra: What to put after it.
    """
    return [word] * times + (extra or [])


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, separators=(',', ':'))}</tool_call>"


def test_tools_are_described_called_and_answered_in_the_templates_own_form():
    environments, reply = (
        make(HERMES, tools=["calculator"]),
        "<think>Hm.</think> " + call("calculator", expression="6*7"),
    )
    with environments.started([ROW], [0]) as (agent_loop,):
        assert agent_loop.opening == environments.encode(ROW)
        assert "Works out an arithmetic expression." in encoder_of().decode_raw(agent_loop.opening)
        rest = f"{END}\n{START}user\n<tool_response>42</tool_response>{END}\n{START}assistant\n"
        assert say(agent_loop, reply) == agent_loop.opening + ids_of(reply + rest)
        assert say(agent_loop, "42") is None
    assert agent_loop.messages[:2] == [
        {"role": "assistant", "content": reply},
        {"role": "tool", "name": "calculator", "content": "42"},
    ]
    assert (agent_loop.last_reply, agent_loop.score, agent_loop.truncated, environments.has_score) == (
        "42",
        None,
        False,
        False,
    )
    assert (agent_loop.metrics["tool_calls"], agent_loop.metrics["malformed"], agent_loop.metrics["turns"]) == (1, 0, 2)
    assert "arithmetic" not in encoder_of().decode_raw(encoder_of(HERMES).encode(ROW))


@pytest.mark.parametrize(
    ("template", "reply"),
    [
        (HERMES, call("repeat", word=7, times="2", extra=[1])),
        (HERMES, r'<tool_call>{"name": "repeat", "arguments": "{\"word\": \"7\", \"times\": 2, \"extra\": [1]}"}'),
        (LLAMA, '<|python_tag|>{"name": "repeat", "parameters": {"word": "7", "times": 2, "extra": [1]}}'),
        (
            GLM,
            "Let me see.\n<tool_call>repeat\n<arg_key>word</arg_key>\n<arg_value>7</arg_value><arg_key>times</arg_key>"
            "<arg_value>2</arg_value><arg_key>extra</arg_key><arg_value>[1]</arg_value>\n</tool_call>",
        ),
    ],
)
def test_arguments_get_the_functions_types(template, reply):
    agent_loop = play(make(template, tools=repeat), reply, "Done.")
    assert observed(agent_loop) == ['["7", "7", 1]']
    (parsed,) = agent_loop.parsed_messages[0]["tool_calls"]
    assert (parsed["function"]["name"], parsed["function"]["arguments"]["extra"]) == ("repeat", [1])


def test_a_reward_function_sees_thoughts_and_calls_apart_from_the_text():
    def reward(completions, episode_messages):
        seen.extend([*completions, *episode_messages])
        return [0]

    reply = f"<think>\nHm.\n</think>\n\nWait.\n{call('calculator', expression='6*7')}<tool_call>oops</tool_call>"
    agent_loop, seen = play(make(HERMES, tools=["calculator"]), reply, "42"), []
    row = dataclasses.replace(ROW, prompt=ROW.messages)
    make_reward_manager({"name": reward})([row], ["42"], [[7]], TrainerState(), [agent_loop])
    assert seen[0] == seen[1] and seen[0][-1] == {"role": "assistant", "content": "42"}
    assert seen[0][0] == {
        "role": "assistant",
        "reasoning_content": "Hm.",
        "content": "Wait.\n<tool_call>oops</tool_call>",
        "tool_calls": [{"type": "function", "function": {"name": "calculator", "arguments": {"expression": "6*7"}}}],
    }


@pytest.mark.parametrize(
    ("template", "reply"),
    [(LLAMA, '{"name": "Ada"}'), (HERMES, f"<think>{call('repeat')}</think>No."), (GLM, "Done.")],
)
def test_a_reply_without_a_call_ends_the_episode(template, reply):
    with make(template, tools=repeat).started([ROW], [0]) as (agent_loop,):
        assert say(agent_loop, reply) is None


@pytest.mark.parametrize(
    ("template", "reply", "told"),
    [
        (HERMES, '<tool_call>{"name": "repeat", "argu', "not valid JSON"),
        (HERMES, "<tool_call>[1]</tool_call>", 'a call should be {"name"'),
        (HERMES, call("repeet"), "no tool repeet. Did you mean repeat?"),
        (HERMES, call("repeat", word="a"), "argument times of repeat is missing"),
        (HERMES, call("repeat", word="a", times="many"), "times of repeat is 'many'; it should be a valid integer"),
        (HERMES, call("repeat", text="a"), "no argument text. It takes word, times, extra"),
        (LLAMA, '{"name": "repeat", "parameters": {', "not valid JSON"),
        (GLM, "<tool_call>repeat<arg_key>word</arg_key></tool_call>", "each in its tags"),
    ],
)
def test_a_malformed_call_becomes_an_observation(template, reply, told):
    agent_loop = play(make(template, tools=repeat), reply)
    assert told in observed(agent_loop)[0] and agent_loop.metrics["malformed"] == 1


def test_a_tool_that_raises_or_hangs_becomes_an_observation_and_the_others_still_run():
    release = threading.Event()

    def stuck():
        """Waits."""
        release.wait()

    async def later(word: str):
        """Answers in a while.

        Args:
            word: The answer.
        """
        await asyncio.sleep(0)
        return word

    calls = call("calculator", expression="1/0") + call("stuck") + call("later", word="x" * 99)
    agent_loop = play(
        make(HERMES, tools=["calculator", stuck, later], timeout=1, max_observation_tokens=60), calls, "Ok"
    )
    release.set()
    told = ["Error: ValueError: division by zero", "Error: stuck did not finish within 1 seconds", "x" * 57 + "..."]
    assert observed(agent_loop) == told and not agent_loop.truncated
    assert [agent_loop.metrics[name] for name in ("tool_calls", "tool_errors", "timeouts", "malformed")] == [3, 1, 1, 0]


def test_a_method_can_be_a_tool():
    class Counter:
        total = 1

        def add(self, amount: int):
            """Adds to the total.

            Args:
                amount: How much.
            """
            return self.total + amount

    assert observed(play(make(HERMES, tools=Counter().add), call("add", amount=2))) == ["3"]


def test_with_an_environment_a_reply_without_a_call_is_its_action():
    agent_loop = play(
        chat.scripted("one", template=HERMES, tools="calculator"), call("calculator", expression="2"), "a", "b"
    )
    assert [message["role"] for message in agent_loop.messages] == [
        "assistant",
        "tool",
        "assistant",
        "user",
        "assistant",
    ]
    assert agent_loop.score == 2


@pytest.mark.parametrize(
    ("template", "tools", "error", "told"),
    [
        (chat.PLAIN, "calculator", ConfigError, "chat template ignores tools"),
        ("{{ tools }}" + chat.PLAIN, "calculator", ConfigError, "does not write calls and their results"),
        (HERMES, [repeat, "tests.envs.test_tools:repeat"], ConfigError, "tools.1: there are two tools called repeat"),
        (HERMES, [call], EpisodeError, "tools.0 cannot be described to the model.*docstring"),
        (HERMES, [chat.Scripted], EpisodeError, "should be a function"),
        (HERMES, "absent.py:f", EpisodeError, "tools.0: there is no file absent.py"),
    ],
)
def test_tools_that_cannot_work_are_refused(template, tools, error, told):
    with pytest.raises(error, match=told):
        make(template, tools=tools)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.1 + 0.2", "0.3"),
        ("1 / 3 * 3", "1"),
        (" 2 / 3\n", "0.666666666667"),
        ("2 + 3^2 \u00d7 2", "20"),
        ("-7 // 2 + -7 % 2", "-3"),
        ("sqrt(16) + abs(-2) + 2 ** -1", "6.5"),
        ("2 ** 100", str(2**100)),
        ("1 ** 10 ** 100", "1"),
        ("1e-7", "0.0000001"),
    ],
)
def test_the_calculator_is_exact(expression, value):
    assert calculator(expression) == value


@pytest.mark.parametrize(
    ("expression", "told"),
    [
        ("9 ** 9 ** 9", "too large"),
        ("2 ** 2000 * 2 ** 2000 * 2 ** 2000", "too large"),
        ("1e999", "too large"),
        ("1+" * 300 + "1", "longer than 500"),
        ("sqrt(-1)", "not a real number"),
        ("5 % 0", "division by zero"),
        ("2 +", "not an arithmetic expression"),
        ("x + 1", "x is not allowed"),
        ("len('a')", "not allowed"),
        ("1,000", "not allowed"),
    ],
)
def test_the_calculator_says_what_it_cannot_do(expression, told):
    with pytest.raises(ValueError, match=told):
        calculator(expression)

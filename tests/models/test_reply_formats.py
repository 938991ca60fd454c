"""Thoughts and calls that a family marks with tokens of its own reach rewards, environments and clients alike."""

import json

import pytest

from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.sft import SFTEncoder
from jaxrl.data.turns import Turn
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.envs import chat
from tests.envs.test_tools import repeat
from tests.rewards.scoring import make_reward_manager, rows_with, scores_of
from tests.serving import servers
from tests.serving.test_replies import TOOLS, answer

_HARMONY_TEMPLATE = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% set is_last = loop.last and not add_generation_prompt %}"
    "{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') %}"
    "{% set is_answered = later | rejectattr('tool_calls') | list %}"
    "{% if m.thinking and (is_last or m.tool_calls and not is_answered) %}"
    "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}<|start|>{{ m.role }}"
    "{% if m.tool_calls %} to=functions.{{ m.tool_calls[0].function.name }}<|channel|>commentary json<|message|>"
    "{{ m.tool_calls[0].function.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}"
    "{{ '<|return|>' if is_last else '<|end|>' }}{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# It opens a thought after a tool's result, which is part of the model's turn.
_GEMMA_TEMPLATE = (
    "{% if tools %}<|turn>system\n{{ tools | tojson }}<turn|>{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ '' if loop.previtem.role != 'tool' else '<|tool_response>' }}{{ m.content }}"
    "<tool_response|>{% else %}{% if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role }}\n{% endif %}"
    "{% for call in m.tool_calls %}<|tool_call>call:{{ call.function.name }}{{ call.function.arguments }}<tool_call|>"
    "{% endfor %}{{ '<|tool_response>' if m.tool_calls else m.content + '<turn|>' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}"
    "{{ '<|channel>thought\n' if messages[-1].role == 'tool' else '<|turn>assistant\n' }}{% endif %}"
)
_MISTRAL_TEMPLATE = "{# [THINK] #}" + chat.HERMES.replace(
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>", "[TOOL_CALLS]{{ call.function.name }}[ARGS]{}"
)
_FAMILIES = {
    "gpt-oss": (_HARMONY_TEMPLATE, chat.HARMONY_TOKENS),
    "gemma": (_GEMMA_TEMPLATE, chat.GEMMA_TOKENS),
    "mistral": (_MISTRAL_TEMPLATE, chat.MISTRAL_TOKENS),
    "qwen": (chat.HERMES + "{% if add_generation_prompt %}<think>\n{% endif %}", {}),
}
ANALYSIS = "<|channel|>analysis<|message|>"
NEXT = "<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
THOUGHT = "<|channel>thought\n"


def encoder_of(family):
    template, tokens = _FAMILIES[family]
    return chat.encoder_of(template, **tokens)


@pytest.mark.parametrize(
    ("family", "recorded", "stops"),
    [("gpt-oss", "gpt_oss", {"<|call|>", "<|return|>"}), ("gemma", "gemma4_experts", {"<turn|>", "<|tool_response>"})],
)
def test_a_reply_stops_after_an_answer_or_a_call_although_the_config_names_neither(family, recorded, stops):
    template, tokens = _FAMILIES[family]
    folder = chat.folder_of(template, tokens["special"])
    config = json.loads((tiny.ROOT / f"tests/recorded/{recorded}.json").read_text())["new"]
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": None}))
    encoder = PromptEncoder(SavedModel.open(folder, weights=False), None)
    assert {encoder.decode_raw([id_]) for id_ in encoder.stop_ids} == {chat.END, *stops}


def score(encoder, ids, reward="exact_match", **options):
    manager = make_reward_manager(reward, encoder=encoder, **options)
    return scores_of(manager, rows_with("42"), encoder.decode([ids]), [ids]).total[0]


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("gpt-oss", f"{ANALYSIS}41?{NEXT}{FINAL}42<|return|>", 1),
        ("gpt-oss", f"{FINAL}42<|return|>", 1),
        ("gpt-oss", "42<|return|>", 1),
        ("gpt-oss", f"{ANALYSIS}42", 0),
        ("gpt-oss", f"{ANALYSIS}42<|return|>", 0),
        ("gpt-oss", f"{ANALYSIS}a<|end|>42", 0),
        ("gpt-oss", f"{ANALYSIS}a</think>42", 0),
        ("gpt-oss", "<|channel|>commentary<|message|>42<|return|>", 0),
        ("gpt-oss", "<|channel|>analysis to=python<|message|></think>42<|call|>", 0),
        ("gpt-oss", "<|channel|>finally<|message|>42<|return|>", 0),
        ("gpt-oss", f"{FINAL}4{NEXT}{FINAL}2<|return|>", 0),
        ("gemma", f"{THOUGHT}41?<channel|>42<turn|>", 1),
        ("gemma", "42<turn|>", 1),
        ("gemma", "<think>As the prompt asks.</think>42<turn|>", 1),
        ("gemma", f"{THOUGHT}42<turn|>", 0),
        ("gemma", f"{THOUGHT}42<channel|><turn|>", 0),
        ("gemma", f"{THOUGHT}a</think>42", 0),
        ("mistral", f"[THINK]41?[/THINK]42{chat.END}", 1),
        ("mistral", "[THINK]a</think>42", 0),
        ("qwen", f"41?\n</think>\n\n42{chat.END}", 1),
        ("qwen", f"42{chat.END}", 0),
    ],
)
def test_only_the_answer_is_paid(family, reply, expected):
    encoder = encoder_of(family)
    assert score(encoder, chat.ids_of(reply, encoder)) == expected


@pytest.mark.parametrize(
    ("family", "opening", "spelt"), [("gpt-oss", ANALYSIS, NEXT + FINAL), ("gemma", THOUGHT, "<channel|>")]
)
def test_a_marker_that_is_spelt_out_ends_no_thought(family, opening, spelt):
    encoder = encoder_of(family)
    assert score(encoder, chat.ids_of(opening, encoder) + chat.spelt_out(f"{spelt}42")) == 0


def test_a_function_gets_the_usual_tags_and_can_ask_for_the_special_tokens():
    encoder = encoder_of("gpt-oss")
    reply = f"{ANALYSIS}Hm.{NEXT}{FINAL}42<|return|>"
    seen = []

    def reward(completions, raw_completions):
        seen.extend(completions + raw_completions)
        return [1.0]

    assert score(encoder, chat.ids_of(reply, encoder), reward) == 1
    assert seen == ["<think>Hm.</think>42", reply]


def test_a_tokens_end_is_its_place_in_the_decoded_text():
    encoder = encoder_of("gpt-oss")
    ids = chat.ids_of(f"{ANALYSIS}é{NEXT}{FINAL}42<|return|>", encoder)
    (text,) = encoder.decode([ids])
    assert [text[:end] for end in encoder.token_ends(ids)[-4:]] == [text[:-2], text[:-1], text, text]


_ADD = ("add", {"a": 1, "b": "2"})
_ARGUMENTS = json.dumps(_ADD[1])


@pytest.mark.parametrize(
    ("family", "reply", "expected"),
    [
        ("gpt-oss", f"{ANALYSIS}sö{NEXT}{FINAL}go to=it<|return|>", ("sö", "go to=it", [], "stop")),
        ("gpt-oss", f"{ANALYSIS}a{NEXT}{ANALYSIS}b</think>c", ("a\n\nb</think >c", "", [], "length")),
        (
            "gpt-oss",
            f"{ANALYSIS}so{NEXT}<|channel|>commentary to=functions.add <|constrain|>json"
            f"<|message|>{_ARGUMENTS}<|call|>",
            ("so", "", [_ADD], "tool_calls"),
        ),
        (
            "gpt-oss",
            f" to=functions.add<|channel|>commentary json<|message|>{_ARGUMENTS}<|call|>",
            ("", "", [_ADD], "tool_calls"),
        ),
        ("gemma", f"{THOUGHT}so\n<channel|>yes<turn|>", ("so", "yes", [], "stop")),
        ("gemma", "<|channel>thorough<channel|>yes<turn|>", ("thorough", "yes", [], "stop")),
        (
            "gemma",
            f"{THOUGHT}<channel|>Sure."
            + '<|tool_call>call:add{a:1,b:<|"|>2<|"|>}<tool_call|>' * 2
            + "<|tool_response>",
            ("", "Sure.", [_ADD, _ADD], "tool_calls"),
        ),
        ("mistral", f"[THINK]so[/THINK][TOOL_CALLS]add[ARGS]{_ARGUMENTS}{chat.END}", ("so", "", [_ADD], "tool_calls")),
    ],
    ids=lambda value: "",
)
def test_the_endpoint_sets_thoughts_and_calls_apart_streamed_or_not(family, reply, expected):
    with servers.scripted(encoder_of(family)) as served:
        assert answer(served, reply, tools=TOOLS) == expected


def play(family, *replies, **config):
    """Returns the episode, and the text that each reply added to its context."""
    encoder = encoder_of(family)
    added = []
    with chat.make(encoder=encoder, **config).started([chat.ROW], [0]) as (episode,):
        context = episode.opening
        for reply in replies:
            seen = context + chat.ids_of(reply, encoder)
            context = episode.reply(Turn([], seen[len(context) :])).result(chat.WAIT) or []
            added.append(encoder.decode_raw(context[len(seen) :]) if context[: len(seen)] == seen else None)
    return episode, added


@pytest.mark.parametrize(
    ("family", "call", "result", "last"),
    [
        (
            "gpt-oss",
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary to=functions.repeat <|constrain|>json<|message|>"
            '{"word":"a","times":2}<|call|>',
            '<|start|>tool<|message|>["a", "a"]<|end|><|start|>assistant',
            f"{ANALYSIS}So.{NEXT}{FINAL}42<|return|>",
        ),
        (
            "gemma",
            THOUGHT + 'Hm.<channel|><|tool_call>call:repeat{word:<|"|>a<|"|>,times:2}<tool_call|><|tool_response>',
            f'["a", "a"]<tool_response|>{THOUGHT}',
            "So.<channel|>42<turn|>",
        ),
        (
            "mistral",
            '[THINK]Hm.[/THINK][TOOL_CALLS]repeat[ARGS]{"word":"a","times":2}' + chat.END,
            f'\n{chat.START}user\n<tool_response>["a", "a"]</tool_response>{chat.END}\n{chat.START}assistant\n',
            f"[THINK]So.[/THINK]42{chat.END}",
        ),
    ],
    ids=lambda value: "",
)
def test_a_result_follows_the_call_as_it_was_sampled(family, call, result, last):
    episode, added = play(family, call, last, tools=repeat)
    assert added[0] == result
    first, _, final = episode.parsed_messages
    function = {"name": "repeat", "arguments": {"word": "a", "times": 2}}
    assert (first["reasoning_content"], first["content"], first["tool_calls"][0]["function"]) == ("Hm.", "", function)
    assert final == {"role": "assistant", "content": "42", "reasoning_content": "So."}


@pytest.mark.parametrize("arguments", ["{word:a}", "", "{word:" + "[" * 900 + "]" * 900 + "}"], ids=len)
def test_a_call_that_cannot_be_made_is_answered(arguments):
    _, (added,) = play("gemma", f"<|tool_call>call:repeat{arguments}<tool_call|><|tool_response>", tools=repeat)
    assert added.startswith("Error: ")


def test_a_thought_that_a_later_prompt_opened_is_not_paid():
    call = "<|tool_call>call:repeat{}<tool_call|><|tool_response>"
    episode, _ = play("gemma", call, "a</think>42", tools=repeat)
    encoder = encoder_of("gemma")
    manager = make_reward_manager("exact_match", encoder=encoder)
    ids = chat.ids_of("a</think>42", encoder)
    assert manager(rows_with("42"), encoder.decode([ids]), [ids], None, [episode]).total[0] == 0
    assert episode.parsed_messages[-1]["content"] == ""


@pytest.mark.parametrize(
    ("family", "thought"), [("qwen", "<tool_call>{}</tool_call>"), ("mistral", "[THINK][TOOL_CALLS]repeat[ARGS]{}")]
)
def test_a_call_in_a_thought_that_is_never_closed_is_not_made(family, thought):
    episode, _ = play(family, thought + chat.END, tools=repeat)
    assert episode.metrics["tool_calls"] == 0


def test_gpt_oss_reads_neither_its_analysis_nor_its_stop_token_after_an_observation():
    encoder = encoder_of("gpt-oss")
    with chat.scripted("one", "two", encoder=encoder).started([chat.ROW], [0]) as (episode,):
        chat.say(episode, f"{ANALYSIS}Hm.{NEXT}{FINAL}a", "<|return|>", encoder)
        quoting = chat.ids_of(FINAL, encoder) + chat.spelt_out("<|end|>") + chat.ids_of("<|return|>", encoder)
        context = episode.reply(Turn([], quoting)).result(chat.WAIT)
    user = "<|start|>user<|message|>"
    assert context == [
        *chat.ids_of(f"{user}Begin.{NEXT}{FINAL}a<|end|>{user}one{NEXT}{FINAL}", encoder),
        *chat.spelt_out("<|end|>"),
        *chat.ids_of(f"<|end|>{user}two{NEXT}", encoder),
    ]


def learnt(encoder, messages):
    """Returns the text of an example, with each run of targets in brackets."""
    example = SFTEncoder(encoder, "answer", all_tokens=False)(Row(messages, {}, "line 1"))
    texts = encoder.token_texts(example.rest)
    marked = "".join(
        f"⟦{text}⟧" if is_target else text for text, is_target in zip(texts, example.is_target, strict=True)
    )
    return encoder.decode_raw(example.context) + marked.replace("⟧⟦", "")


def test_sft_teaches_gpt_oss_its_own_turns_and_no_end_but_its_stop_tokens():
    messages = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
        {"role": "assistant", "reasoning_content": "d", "tool_calls": [{"name": "f", "arguments": {}}]},
        {"role": "tool", "content": "e"},
        {"role": "assistant", "thinking": "g", "content": "h"},
    ]
    assert learnt(encoder_of("gpt-oss"), messages) == (
        f"<|start|>user<|message|>a{NEXT}⟦{FINAL}b⟧<|end|><|start|>user<|message|>c{NEXT}"
        f"⟦{ANALYSIS}d{NEXT} to=functions.f<|channel|>commentary json<|message|>{{}}<|call|>⟧"
        f"<|start|>tool<|message|>e{NEXT}⟦{ANALYSIS}g{NEXT}{FINAL}h<|return|>⟧"
    )

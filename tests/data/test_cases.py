"""Rows as data sets really hold them, through a whole job. What the model should read is written out by hand."""

import datetime
import functools
import json
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config.loading import load_config
from jaxrl.data.rows import Row
from jaxrl.errors import DataError
from jaxrl.job.job import Job
from tests import tiny
from tests.envs import chat

CASES = [json.loads(line) for line in (Path(__file__).parent / "cases/rows.jsonl").read_text().splitlines()]
ROWS = {case["kind"]: case["rows"] for case in CASES}
THINKING = chat.PLAIN.replace(
    "{{ m.content", "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content"
)
STOCK = ROWS["tools column"][0]["tools"][0]
BOLTS = "<|im_start|>user\nHow many bolts are left?<|im_end|>\n<|im_start|>assistant\n"
CALL = '<tool_call>\n{"name": "stock", "arguments": {"item": "bolt"}}\n</tool_call><|im_end|>'
folder_of = functools.cache(chat.folder_of)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def open_job(rows, template=chat.HERMES, *overrides):
    file = tiny.write_rows(Path("rows.jsonl"), rows) if isinstance(rows, list) else rows
    settings = f"model.path={folder_of(template)}", f"data.train={file}", *overrides
    return Job.open(load_config(None, settings))


def prompts(rows, template=chat.HERMES, *overrides):
    job = open_job(rows, template, *overrides)
    return list(map(job.encoder.decode_raw, job.stream.length_sample.ids))


def lessons(rows, template=chat.HERMES, *overrides):
    """Returns, for each row, what is read before the first target, and the targets."""
    job = open_job(rows, template, "algorithm.name=sft", "data.prompt_column=messages", *overrides)
    decode_raw, examples = job.encoder.decode_raw, job.stream.length_sample.ids
    return [
        (decode_raw(it.context), decode_raw([id_ for id_, is_on in zip(it.rest, it.is_target, strict=True) if is_on]))
        for it in examples
    ]


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


def with_reply(**reply):
    return [{"messages": [ROWS["tools column"][0]["messages"][0], {"role": "assistant", **reply}]}]


def test_a_system_column_comes_after_the_prompts_own_and_before_the_configs():
    (row,) = ROWS["system column"]
    question = {"role": "user", "content": row["prompt"]}
    rows = [
        row,
        {"System Prompt": "Spelt out.", "prompt": [question], "answer": "9"},
        row | {"prompt": [{"role": "system", "content": "Own."}, question]},
        row | {"system": " "},
    ]
    assert prompts(rows, chat.HERMES, "data.system_prompt=Shared.") == [
        turn("system", text) + turn("user", "What is 5 + 4?") + "<|im_start|>assistant\n"
        for text in ("Reply in Roman numerals.", "Spelt out.", "Own.", "Shared.")
    ]


def test_a_system_message_that_cannot_reach_the_model_is_refused():
    choosy = chat.PLAIN.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(DataError, match="line 1 has the role 'system', which the model's chat template leaves out"):
        prompts(ROWS["system column"], choosy)
    with pytest.raises(DataError, match="line 1 is given a system_prompt"):
        prompts(ROWS["system column"], chat.PLAIN, "data.chat_template=false")
    written = [{"system": "Be brief.", "prompt": "Be brief. 5 + 4 =", "answer": "9"}]
    assert prompts(written, chat.PLAIN, "data.chat_template=false") == ["Be brief. 5 + 4 ="]


def test_the_template_is_given_a_rows_tools():
    described = turn("system", json.dumps(STOCK)) + BOLTS
    assert lessons(ROWS["tools column"]) == [(described, CALL)]
    (row,) = ROWS["tools column as JSON text"]
    forms = row["tools"], [json.dumps(STOCK)], [], "[]", None, ["stock"]
    assert prompts([row | {"tools": it} for it in forms]) == [described] * 2 + [BOLTS] * 4


def test_tools_that_cannot_reach_the_model_are_refused():
    (row,) = ROWS["tools column as JSON text"]
    with pytest.raises(DataError, match="line 1 has tools, which the model's chat template leaves out"):
        prompts([row], chat.PLAIN)
    with pytest.raises(DataError, match=r"line 1, column 'tools' has .* not valid JSON"):
        prompts([row | {"tools": row["tools"][:-2]}])
    with pytest.raises(DataError, match=r"line 1 describes the tool 'stock', which environment\.tools lacks"):
        prompts([row], chat.HERMES, "environment.tools=calculator")


def test_an_episode_opens_with_its_rows_tools():
    tool = {"type": "function", "function": {"name": "calculator", "description": "In other words."}}
    rows = [ROWS["tools column as JSON text"][0] | {"tools": [tool]}]
    assert prompts(rows, chat.HERMES, "environment.tools=calculator") == [turn("system", json.dumps(tool)) + BOLTS]


def test_the_template_is_given_a_rows_own_variables():
    forms = {"mood": "own", "chat_template": "Replaced"}, '{"mood": "text"}', None
    rows = [{"prompt": "a", "answer": "b", "chat_template_kwargs": it} for it in forms]
    template = "{{ mood }}: {{ messages[0].content }}"
    assert prompts(rows, template, "data.chat_template_kwargs.mood=usual") == ["own: a", "text: a", "usual: a"]


@pytest.mark.parametrize("mask", ['"weight": 0', '"weight": 0.0', '"loss": false', '"train": false'])
def test_a_masked_turn_is_read_but_not_learnt(mask):
    rows = json.loads(json.dumps(ROWS["weight 0 on a message"]).replace('"weight": 0', mask))
    before = turn("user", "What is 8 times 7?") + turn("assistant", "54") + turn("user", "Check that.")
    assert lessons(rows) == [(before + "<|im_start|>assistant\n", "56<|im_end|>")]
    ((first, rest),) = lessons(rows, chat.HERMES, "algorithm.sft_tokens=all")
    assert first + rest == before.replace("54<|im_end|>", "") + turn("assistant", "56")


def test_a_masked_turn_is_no_reference_answer():
    (row,) = ROWS["weight 0 on a message"]
    rows = [{"messages": row["messages"][2:] + row["messages"][:2]}]
    job = open_job(rows, chat.HERMES, "algorithm.name=sft", "data={prompt_column: messages, eval: rows.jsonl}")
    (asked,) = job.eval_sets["rows"].rows
    assert (asked.prompt, asked.columns["answer"]) == ([{"role": "user", "content": "Check that."}], "56")


def test_a_weight_that_cannot_be_honoured_is_refused():
    with pytest.raises(DataError, match=r"line 1 has a message whose weight is 0\.5; it should be 0 or 1"):
        lessons(with_reply(content="3", weight=0.5))


def test_every_form_of_a_call_has_one_target():
    function = {"name": "stock", "arguments": '{"item":"bolt"}'}
    rows = [
        *ROWS["arguments as JSON text"],
        *with_reply(content=None, tool_calls=[function]),
        *with_reply(content=None, function_call=function),
        *with_reply(tool_calls=json.dumps([{"type": "function", "function": function}])),
    ]
    assert lessons(rows) == [(BOLTS, CALL)] * 4
    joining = chat.HERMES.replace("call.function | tojson", "call.function.name + ' ' + call.function.arguments")
    assert lessons(rows[:1], joining) == [(BOLTS, '<tool_call>\nstock {"item": "bolt"}\n</tool_call><|im_end|>')]
    with pytest.raises(DataError, match=r"line 1.*message 2: a call's arguments .* not valid JSON"):
        lessons(with_reply(tool_calls=[{"name": "stock", "arguments": "item=bolt"}]))


def test_parquet_adds_nothing_to_calls_or_tools():
    door = {
        "type": "function",
        "function": {"name": "open_door", "parameters": {"properties": {"number": {"type": "integer"}}}},
    }
    rows = [
        row | {"tools": [tool]} for row, tool in zip(ROWS["Parquet's nulls in arguments"], (STOCK, door), strict=True)
    ]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    datasets.Dataset.from_list(rows).save_to_disk("saved")
    opened = '<tool_call>\n{"name": "open_door", "arguments": {"number": 4}}\n</tool_call><|im_end|>'
    for source in ("rows.parquet", "saved"):
        (_, first), (context, second) = lessons(source)
        assert (first, second) == (CALL, opened)
        assert json.loads(context.split("\n")[1].removesuffix(chat.END)) == door


def test_a_null_that_json_gives_is_learnt():
    ((_, target),) = lessons(with_reply(tool_calls=[{"name": "stock", "arguments": {"item": None}}]))
    assert target == CALL.replace('"bolt"', "null")


@pytest.mark.parametrize("tokens", ["completion", "all"])
def test_a_call_or_a_thought_that_the_template_drops_is_refused(tokens):
    settings = [f"algorithm.sft_tokens={tokens}"] * (tokens == "all")
    with pytest.raises(DataError, match="line 1 has a tool call, which the model's chat template leaves out"):
        lessons(ROWS["tool call that the template drops"], chat.PLAIN, *settings)
    with pytest.raises(DataError, match="line 1 has a tool call"):
        lessons(with_reply(tool_calls=[{"name": "stock"}] * 2), chat.LLAMA, *settings)
    with pytest.raises(DataError, match="line 1: the chat template leaves out the assistant's reasoning_content"):
        lessons(ROWS["reasoning that the template drops"], chat.HERMES, *settings)


def test_a_thought_that_the_template_writes_is_learnt():
    ((_, target),) = lessons(ROWS["reasoning that the template drops"], THINKING)
    assert target == "(It is 7 times 13.)No.<|im_end|>"


def test_a_call_that_the_template_drops_from_a_prompt_is_refused():
    history = [*ROWS["tool call that the template drops"][0]["messages"], {"role": "tool", "content": "3"}]
    with pytest.raises(DataError, match="line 1 has a tool call"):
        prompts([{"prompt": history, "answer": "3"}], chat.PLAIN)


def test_a_finished_answer_is_no_part_of_a_prompt():
    (row,) = ROWS["final assistant turn in a prompt"]
    rows = [row | {"answer": "Own"}, {"messages": row["messages"]}]
    job = open_job(rows, chat.HERMES, "data={prompt_column: messages, eval: rows.jsonl}")
    for asked in (job.stream.length_sample, job.eval_sets["rows"]):
        assert (
            list(map(job.encoder.decode_raw, asked.ids))
            == [turn("user", "What is 14 + 29?") + "<|im_start|>assistant\n"] * 2
        )
        assert [(it.prompt, it.columns["answer"]) for it in asked.rows] == [
            (row["messages"][:1], it) for it in ("Own", "43")
        ]


def test_no_turn_is_sampled_after_a_finished_one():
    (row,) = ROWS["final assistant turn in a prompt"]
    with pytest.raises(DataError, match="prompt 1 ends with the assistant's turn"):
        chat.encoder_of().encode(Row(row["messages"], {}, "prompt 1"))


def test_sharegpt_is_read_as_messages():
    speakers = {
        "system": "Count.",
        "Human": "Bolts?",
        "function_call": CALL.split("\n")[1],
        "observation": "3",
        "gpt": "3.",
    }
    rows = [*ROWS["ShareGPT"], {"conversations": [{"from": who, "value": said} for who, said in speakers.items()]}]
    assert lessons(rows, chat.HERMES, "data.prompt_column=conversations") == [
        (turn("user", "Name a prime above 20.") + "<|im_start|>assistant\n", "23<|im_end|>"),
        (turn("system", "Count.") + turn("user", "Bolts?") + "<|im_start|>assistant\n", CALL + "3.<|im_end|>"),
    ]


def test_a_completion_of_messages_written_as_text_is_refused():
    with pytest.raises(DataError, match="column 'completion' is chat messages written out as text"):
        lessons([{"messages": "a", "completion": "[{'role': 'assistant', 'content': 'b'}]"}])


@pytest.mark.parametrize(
    ("form", "text"),
    [("%Y-%m-%d", "2024-03-05"), ("%d %b %Y", "05 Mar 2024"), ("%A, %B %-d %%d", "Tuesday, March 5 %d")],
)
def test_a_template_is_told_the_jobs_date(form, text):
    template = "\n {% if strftime_now is defined %}{{ strftime_now('FORM') }}{% endif %} {{ messages[0].content }}"
    template = template.replace("FORM", form)
    assert prompts([{"prompt": "a", "answer": "b"}], template, "data.date=2024-03-05") == [f"\n{text} a"]


def test_a_templates_clock_stands_still():
    first, second = prompts(
        [{"prompt": "a", "answer": "b"}] * 2, "{{ strftime_now('%F %T.%f') }}{{ messages[0].content }}"
    )
    assert first == second
    assert abs(datetime.date.fromisoformat(first[:10]) - datetime.date.today()).days <= 1

import collections
import json
import re
import uuid
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.config.loading import dump_config, load_config
from jaxrl.data.datasets import DataSets, blend
from jaxrl.errors import JaxrlError
from jaxrl.job.job import Job
from tests import tiny

QUESTION = [{"role": "user", "content": "a b"}]


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, count in (("long", 200), ("short", 20)):
        rows = [{"prompt": f"{name} {index}", f"{name}_id": index} for index in range(count)]
        tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "mine.py").write_text(
        "def split(row):\n"
        "    prompt, answer = row['text'].split('=')\n"
        "    return {'prompt': prompt, 'answer': answer}\n"
        "def forgets(row):\n"
        "    row['x'] = 1\n"
    )


def sets(*overrides, seed=0, **data):
    return DataSets(load_config(None, ["model.path=x", *overrides], **({"data": data} if data else {})).data, seed)


def prompts(rows):
    return [row.prompt for row in rows]


@given(st.lists(st.integers(1, 30), min_size=2, max_size=4), st.booleans(), st.integers(0, 99))
def test_a_blend_takes_each_sources_rows_in_turn_and_ends_with_the_row_that_exhausts(sizes, uses_all, seed):
    until = "all_exhausted" if uses_all else "first_exhausted"
    order = blend(sizes, range(1, len(sizes) + 1), until, None, np.random.default_rng(seed))
    owners = [(source, row) for source, size in enumerate(sizes) for row in range(size)]
    taken, has_ended = [0] * len(sizes), False
    for source, row in (owners[index] for index in order):
        assert not has_ended and row == taken[source] % sizes[source]
        taken[source] += 1
        has_ended = (all if uses_all else any)(count >= size for count, size in zip(taken, sizes, strict=True))
    assert has_ended


def test_sources_are_blended_by_probability_and_share_their_columns():
    sources = [{"path": "long.jsonl", "probability": 0.2}, {"path": "short.jsonl", "probability": 0.8}]
    rows = sets(train=sources, blend_until="all_exhausted").train
    counts = collections.Counter(row.source for row in rows)
    assert counts["long"] == 200 and 0.75 < counts["short"] / len(rows) < 0.85
    assert all(row.columns.keys() == {"long_id", "short_id"} for row in rows)
    limited = [prompts(sets(train=sources, max_rows=15, seed=seed).train) for seed in (0, 0, 1)]
    assert len(limited[0]) == 15 and limited[0] == limited[1] != limited[2]


def test_held_out_rows_are_never_trained_on_even_when_a_source_repeats():
    data = sets(train=["long.jsonl", "short.jsonl"], holdout=0.1, blend_until="all_exhausted")
    held, trained = data.eval["held_out"], set(prompts(data.train))
    assert collections.Counter(row.source for row in held) == {"long": 20, "short": 2}
    assert len(trained) == 198 and trained.isdisjoint(prompts(held))


def test_the_held_out_prompts_follow_neither_the_runs_seed_nor_the_order_of_the_rows(tmp_path):
    def held(path="long.jsonl", seed=0, **data):
        return prompts(sets(train=path, holdout=0.1, seed=seed, **data).eval["held_out"])

    tiny.write_rows(tmp_path / "reversed.jsonl", [{"prompt": f"long {index}"} for index in reversed(range(200))])
    assert held(max_eval_rows=5) == held(max_eval_rows=5, seed=1)
    assert set(held()) == set(held("reversed.jsonl", seed=2)) != set(held(holdout_seed=1))


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=40), min_size=1, max_size=3), st.integers(0, 9))
def test_all_rows_with_one_prompt_fall_on_one_side(numbers, seed):
    forms = [
        lambda number: f"What is {number}?",
        lambda number: f" what is  {number}?\n",
        lambda number: [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {number}?"}],
    ]
    sources = [
        [{"prompt": forms[place % 3](it), "number": it, "place": place} for place, it in enumerate([*own, *range(9)])]
        for own in numbers
    ]
    data = sets(train=sources, holdout=0.1, holdout_seed=seed, blend_until="all_exhausted") if sources[1:] else None
    data = data or sets(train=sources[0], holdout=0.1, holdout_seed=seed)
    held, trained = ({row.columns["number"] for row in rows} for rows in (data.eval["held_out"], data.train))
    assert held and held.isdisjoint(trained) and held | trained == set(range(9)).union(*numbers)


@pytest.mark.parametrize("column", ["image", "target"])
def test_rows_that_share_a_text_are_told_apart_by_their_images_or_their_task(column):
    data = sets(train=[{"prompt": "What is it?", column: f"{index % 20}.png"} for index in range(40)], holdout=0.25)
    held, trained = ({row.columns[column] for row in rows} for rows in (data.eval["held_out"], data.train))
    assert (len(held), len(trained), held & trained) == (5, 15, set())


def test_the_recorded_case_of_repeated_rows_holds_out_one_whole_prompt():
    cases = map(json.loads, (Path(__file__).parent / "cases/rows.jsonl").read_text().splitlines())
    data = sets(train=next(case["rows"] for case in cases if "hold-out" in case["kind"]), holdout=0.25)
    held = prompts(data.eval["held_out"])
    assert (len(held), len(set(held)), len(data.train), held[0] in prompts(data.train)) == (3, 1, 9, False)


def test_a_transform_that_draws_at_random_leaves_the_split_as_it_is():
    def vary(row):
        return {"prompt": f"{row['prompt']} {uuid.uuid4()}"}

    splits = [sets(train="long.jsonl", holdout=0.1, transform=vary).eval["held_out"] for _ in range(2)]
    first, second = ([row.columns["long_id"] for row in rows] for rows in splits)
    assert first == second and len(first) == 20


def test_evaluation_sets_are_named_and_limited():
    named = sets(eval=["long.jsonl", {"path": "long.jsonl", "name": "few", "max_rows": 2}], max_eval_rows=3).eval
    assert {name: prompts(rows) for name, rows in named.items()} == {
        "long": ["long 0", "long 1", "long 2"],
        "few": ["long 0", "long 1"],
    }


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        pytest.param({"prompt": QUESTION, "answer": "c"}, {}, id="TRL"),
        pytest.param({"prompt": QUESTION, "solution": "c"}, {"answer_column": "solution"}, id="TRL solution"),
        pytest.param({"prompt": QUESTION, "reward_model": {"style": "rule", "ground_truth": "c"}}, {}, id="verl"),
        pytest.param(
            {"context_messages": QUESTION, "label": "c"},
            {"prompt_column": "context_messages", "answer_column": "label"},
            id="OpenRLHF",
        ),
    ],
)
def test_other_libraries_layouts_need_column_settings_at_most(record, settings):
    pq.write_table(pa.Table.from_pylist([record | {"data_source": "sums"}]), "theirs.parquet")
    (row,) = sets(train={"path": "theirs.parquet", **settings}).train
    assert (row.prompt, row.columns["answer"], row.source) == (QUESTION, "c", "sums")


def test_a_row_goes_through_the_transform_the_template_and_the_system_prompt(tmp_path):
    tiny.write_rows(tmp_path / "raw.jsonl", [{"text": "1+{1}=2"}])
    tiny.write_rows(tmp_path / "chat.jsonl", [{"prompt": QUESTION}])
    own = {"path": "raw.jsonl", "transform": "mine.py:split", "system_prompt": "Own."}
    named = sets(eval=[own, "chat.jsonl"], input_template=r"{prompt} Use \boxed{}.", system_prompt="Shared.").eval
    (raw,), (chat,) = named["raw"], named["chat"]
    assert (raw.prompt, raw.columns["answer"]) == (r"1+{1} Use \boxed{}.", "2")
    assert raw.messages == [{"role": "system", "content": "Own."}, {"role": "user", "content": raw.prompt}]
    assert [message["content"] for message in chat.messages] == ["Shared.", r"a b Use \boxed{}."]


def test_an_override_reaches_into_a_bare_path_and_the_result_can_be_saved(tmp_path):
    overrides = ["model.path=x", "data.train=[a.csv, b.csv]", "data.train.1.max_rows=2", "data.eval=a/b"]
    config = load_config(None, [*overrides, "data.eval.split=dev", "data.chat_template_kwargs.think=false"])
    assert (config.data.train[1].path, config.data.train[1].max_rows, config.data.eval.split) == ("b.csv", 2, "dev")
    (tmp_path / "saved.yaml").write_text(dump_config(config))
    assert hash(load_config("saved.yaml")) == hash(config)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train.spilt=a", "Did you mean data.train.split?"),
        ("data.split=a", "Did you mean data.train.split?"),
        ("data.train=[{path: a, max_rows: 0}]", "data.train.0.max_rows is 0"),
        ("data.train=[{path: a, probability: 0.5}, b]", "data.train.1.probability is missing"),
        ("data.train=[{path: a, probability: 0.5}, {path: b, probability: 0.2}]", "add up to 0.7"),
        ("data.train=[long.jsonl, lost.jsonl]", "data.train.1: cannot read lost.jsonl"),
        ("data.eval={path: a, probability: 1}", "data.eval.probability cannot apply"),
        ("data.eval=[short.jsonl, short.jsonl]", "two sets called"),
        ("data.max_eval_rows=3", "data.max_eval_rows cannot apply"),
        ("data.blend_until=all_exhausted", "data.blend_until cannot apply"),
        ("data.input_template='Say {}'", "should have {prompt}"),
        ("data={system_prompt: a, chat_template: false}", "data.system_prompt cannot apply"),
        ("data.holdout=0.999", "leaves none"),
        ("data.train.answer_column=gold", "data.train.answer_column sets the name"),
        ("data.transform=mine.py:split", "short.jsonl, line 1: the transform raised KeyError: 'text'"),
        ("data.transform=mine.py:forgets", "line 1: the transform returned None"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(JaxrlError, match=re.escape(message)):
        data = sets("data.train=short.jsonl", override)
        _ = data.train, data.eval


def test_a_job_encodes_its_blend_and_its_held_out_rows(job):
    (job / "more.csv").write_text("Question;Answer\nz z;007\n")
    overrides = [
        "data.train=[train.jsonl, {path: more.csv, prompt_column: question}]",
        "data.input_template=q {prompt}",
    ]
    stream = Job.open(load_config("job.yaml", [*overrides, "data.blend_until=all_exhausted"])).stream
    expected = {f"q {row['prompt']}" for row in [*tiny.ROWS, {"prompt": "z z"}]}
    assert set(map(tuple, stream.take(0, len(stream.rows))[0].ids)) == {tuple(tiny.prompt_ids(one)) for one in expected}
    held = Job.open(load_config("job.yaml", ["data.holdout=0.25"])).eval_sets["held_out"]
    assert held.ids == [tiny.prompt_ids(tiny.ROWS[row.columns["id"]]["prompt"]) for row in held.rows]
    assert len(held.ids) == 6
